"""A Llama of transformers with a cache, as users write it, and as it is fused by hand."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm(layers: slice = slice(None)) -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    model.model.layers = model.model.layers[layers]
    model.config.num_hidden_layers = len(model.model.layers)
    return model.eval()


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class Plain(nn.Module):
    """``(tokens, positions)`` to the last logits, or without ``ends`` from and to hidden states."""

    def __init__(self, model: Any, context: int, ends: bool = True) -> None:
        super().__init__()
        body: Any = model.model
        self.layers = body.layers
        self.ends: Any = ends and nn.ModuleList([body.embed_tokens, body.norm, model.lm_head])
        cos, sin = body.rotary_emb(torch.zeros(1), torch.arange(context)[None])
        self.cos, self.sin = nn.Buffer(cos[0]), nn.Buffer(sin[0])
        self.slots = nn.Buffer(torch.arange(context))
        for name in (f"{side}{index}" for index in range(len(self.layers)) for side in "kv"):
            sizes = self.cache_shape(model.config.num_key_value_heads, context, cos.shape[-1])
            self.register_buffer(name, torch.zeros(sizes))

    def cache_shape(self, heads: int, context: int, depth: int) -> tuple[int, ...]:
        return 1, heads, context, depth

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        x, place = self.ends[0](x) if self.ends else x, self.place(positions)
        cos, sin = self.cos[positions][:, None], self.sin[positions][:, None]
        for index, layer in enumerate(self.layers):
            own, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                projection(normed).view(1, x.shape[1], -1, own.head_dim)
                for projection in (own.q_proj, own.k_proj, own.v_proj)
            )
            caches = self.get_buffer(f"k{index}"), self.get_buffer(f"v{index}")
            y = self.attend(_rotated(q, cos, sin), _rotated(k, cos, sin), v, *caches, place)
            x = x + own.o_proj(y.flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.ends[2](self.ends[1](x[:, -1])) if self.ends else x

    def place(self, positions: Tensor) -> Any:
        return positions, self.slots <= positions[:, None]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, place: Any
    ) -> Tensor:
        """The first three, and the result, are (1, tokens, heads, depth)."""
        positions, mask = place
        keys[:, :, positions], values[:, :, positions] = k.transpose(1, 2), v.transpose(1, 2)
        keys, values = (x.repeat_interleave(q.shape[2] // k.shape[2], 1) for x in (keys, values))
        y = functional.scaled_dot_product_attention(q.transpose(1, 2), keys, values, mask)
        return y.transpose(1, 2)


class Fused(Plain):
    """With ExecuTorch's two operators, for consecutive positions."""

    def cache_shape(self, heads: int, context: int, depth: int) -> tuple[int, ...]:
        return 1, context, heads, depth

    def place(self, positions: Tensor) -> Any:
        torch._check((start := positions[0].item()) >= 0)  # noqa: SLF001
        torch._check(start + positions.shape[0] <= len(self.slots))  # noqa: SLF001
        return start

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, place: Any
    ) -> Tensor:
        torch.ops.llama.update_cache(k, keys, place)
        torch.ops.llama.update_cache(v, values, place)
        return torch.ops.llama.custom_sdpa(q, keys, values, place, None, 0.0, True)
