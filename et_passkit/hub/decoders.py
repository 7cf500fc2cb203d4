"""A decoder of transformers as one method with a cache, as ExecuTorch's text runner calls it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from et_passkit.contracts.errors import PasskitError
from et_passkit.data.calls import Call
from et_passkit.data.tokens import PROMPT, played
from et_passkit.toolchain.parts import Loaded

_WRITTEN_TEXTS, _WRITTEN_TOKENS = 16, 128
_MOST_STEPS = 256  # Of a program that takes one token at a time.
_CHECKED_STEPS = 4


class Decoder(nn.Module):
    """``(tokens, positions)`` to the logits of the next token. Only the first position is read."""

    def __init__(self, model: Any, context: int) -> None:
        from transformers import StaticCache
        from transformers.cache_utils import StaticLayer

        super().__init__()
        self.model, self._cache = model, StaticCache(config=model.config, max_cache_len=context)
        self._keyword = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        if not all(isinstance(layer, StaticLayer) for layer in self._cache.layers):
            raise PasskitError(
                f"{type(model).__name__} has state other than keys and values. Wrap it in a module "
                "that keeps that in buffers, and lower the module."
            )
        # A sliding window is left to the mask: its own kind of layer branches on the position.
        self._cache.layers = [StaticLayer(context) for _ in self._cache.layers]
        with torch.no_grad():  # The first call gives each layer's cache its shape.
            self._logits(torch.zeros(1, 1, dtype=torch.int64), self._cache)
        for index, layer in enumerate(self._cache.layers):
            self.register_buffer(f"keys_{index}", torch.zeros_like(layer.keys))
            self.register_buffer(f"values_{index}", torch.zeros_like(layer.values))
            layer.keys = layer.values = layer.cumulative_length = None

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        cache, first = copy.copy(self._cache), positions[0]
        cache.layers = list(map(copy.copy, cache.layers))
        for index, layer in enumerate(cache.layers):
            layer.keys = self.get_buffer(f"keys_{index}")
            layer.values = self.get_buffer(f"values_{index}")
            layer.cumulative_length = first.clone()  # The caller counts, so this is no state.
        return self._logits(tokens, cache)[:, -1]

    def _logits(self, tokens: Tensor, cache: Any) -> Tensor:
        return self.model(input_ids=tokens, use_cache=True, **{self._keyword: cache}).logits


def loaded(model: Any, name: str, context: int, is_dynamic: bool) -> Loaded:
    def calls(count: int, length: int, purpose: str) -> Sequence[Call]:
        texts = _written(model, count, min(length, context))
        return [call for call, _ in played(texts, context if is_dynamic else 1, purpose)]

    checks = calls(1, PROMPT + _CHECKED_STEPS, "validation")
    ids = model.generation_config.eos_token_id
    ends = [ids] if isinstance(ids, int) else list(ids or ())
    constants = {
        "get_max_seq_len": context,
        "get_max_context_len": context,
        "get_vocab_size": model.get_output_embeddings().weight.shape[0],
        "get_bos_id": model.generation_config.bos_token_id or 0,
        **({"get_eos_ids": ends} if ends else {}),
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": is_dynamic,
    }
    texts = _WRITTEN_TEXTS if is_dynamic else max(_MOST_STEPS // min(_WRITTEN_TOKENS, context), 1)
    return Loaded(
        Decoder(model, context).eval(),
        checks[0].args,
        dynamic_shapes=token_shapes(context) if is_dynamic else None,
        constant_methods=constants,
        reader_options={"tokenizer": name},
        checks=checks,
        calibration=lambda: calls(texts, _WRITTEN_TOKENS, "calibration"),
    )


def token_shapes(context: int) -> tuple[Any, ...]:
    """A caller may give each token's position, or only the first's."""
    tokens, positions = (torch.export.Dim(name, min=1, max=context) for name in ("tokens", "given"))
    return {1: tokens}, {0: positions}


@torch.no_grad()
def _written(model: Any, count: int, length: int) -> list[Tensor]:
    """Texts that the model goes on with from a random token, the same every time."""
    from transformers import GenerationConfig

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        first = torch.randint(model.get_input_embeddings().num_embeddings // 2, (count, 1))
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), length - 1)
        plain = {"top_k": 0, "top_p": 1.0, "temperature": 1.0, "repetition_penalty": 1.0}
        config = GenerationConfig(do_sample=True, pad_token_id=0, **lengths, **plain)
        return list(model.generate(first, config, attention_mask=torch.ones_like(first)))
