"""Whisper as two methods. What the encoder has heard goes to the decoder through its ports."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from et_passkit.contracts.errors import PasskitError, unknown
from et_passkit.data.recordings import windows_of
from et_passkit.data.text import transformers_package
from et_passkit.hub.decoders import token_shapes
from et_passkit.hub.generating import Generator
from et_passkit.toolchain.parts import Loaded

_START = "<|startoftranscript|>"
_MULTILINGUAL = 51_865  # Tokens. The models for English alone have one fewer.


class Encoder(nn.Module):
    """From a spectrogram to each decoder layer's keys and values, as (1, frames, heads, depth)."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.model.encoder
        self.readers: Any = nn.ModuleList(
            layer.encoder_attn for layer in model.model.decoder.layers
        )

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        heard = self.encoder(features).last_hidden_state
        return tuple(
            projection(heard).unflatten(-1, (reader.num_heads, -1))
            for reader in self.readers
            for projection in (reader.k_proj, reader.v_proj)
        )


class Decoder(nn.Module):
    """``(tokens, positions, memory)`` to the logits of the next token."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.decoder, self.head, self.context = model.model.decoder, model.proj_out, context
        for index, layer in enumerate(self.decoder.layers):
            sizes = 1, layer.self_attn.num_heads, context, layer.self_attn.head_dim
            self.register_buffer(f"keys_{index}", torch.zeros(sizes))
            self.register_buffer(f"values_{index}", torch.zeros(sizes))

    def forward(self, tokens: Tensor, positions: Tensor, memory: tuple[Tensor, ...]) -> Tensor:
        slots = positions[0] + torch.arange(tokens.shape[1])
        mask = torch.arange(self.context) <= slots[:, None]
        x = self.decoder.embed_tokens(tokens)
        x = x + functional.embedding(slots, self.decoder.embed_positions.weight)
        for index, layer in enumerate(self.decoder.layers):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(x)
            cached = (
                self.get_buffer(f"{name}_{index}").index_copy_(2, slots, _heads(own, made(normed)))
                for name, made in (("keys", own.k_proj), ("values", own.v_proj))
            )
            x = x + _attend(own, normed, *cached, mask)
            heard = (part.transpose(1, 2) for part in memory[2 * index : 2 * index + 2])
            x = x + _attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), *heard, None)
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return self.head(self.decoder.layer_norm(x[:, -1]))


def _heads(attention: Any, x: Tensor) -> Tensor:
    return x.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)


def _attend(attention: Any, x: Tensor, *operands: Any) -> Tensor:
    y = functional.scaled_dot_product_attention(_heads(attention, attention.q_proj(x)), *operands)
    return attention.out_proj(y.transpose(1, 2).flatten(2))


def loaded(model: Any, context: int, is_dynamic: bool) -> Loaded:
    if not hasattr(model, "proj_out"):
        raise PasskitError("This whisper has no head. Give a WhisperForConditionalGeneration.")
    config, settings, encoder = model.config, model.generation_config, Encoder(model).eval()
    sizes = 1, config.num_mel_bins, 2 * config.max_source_positions
    features = torch.randn(sizes, generator=torch.Generator()) / 4
    with torch.no_grad():
        memory = encoder(features)
    tokens = torch.full((1, 1 + is_dynamic), config.decoder_start_token_id)
    shapes = *token_shapes(context), (None,) * len(memory)
    return Loaded(
        {"encode": encoder, "decode": Decoder(model, context).eval()},
        {"encode": (features,), "decode": (tokens, torch.arange(tokens.shape[1]), memory)},
        dynamic_shapes={"decode": shapes} if is_dynamic else None,
        constant_methods={
            "get_max_context_len": context,
            "get_vocab_size": config.vocab_size,
            "get_bos_id": config.decoder_start_token_id,
            "get_eos_ids": torch.tensor(settings.eos_token_id).flatten().tolist(),
            "enable_dynamic_shape": is_dynamic,
        },
    )


def spectrograms(recording: Path, sizes: Sequence[int]) -> Iterator[Tensor]:
    """One for each stretch that the encoder takes, which is 30 seconds for the published models."""
    _, bins, frames = sizes
    extractor = transformers_package().WhisperFeatureExtractor(feature_size=bins)
    rate, length = extractor.sampling_rate, frames * extractor.hop_length
    for (sound,) in windows_of(recording, rate, 1, length):
        made = extractor(sound.numpy(), sampling_rate=rate, max_length=length, return_tensors="pt")
        yield made.input_features


def prompt_for(generator: Generator, tokenizer: Any, language: str | None) -> list[int]:
    """For plain text without timestamps. Unless it is given, the model tells the language."""
    known = tokenizer.get_vocab()
    if _START not in known:
        raise PasskitError("The tokenizer is not whisper's. Give the model's own.")
    start, plain = known[_START], known["<|notimestamps|>"]
    if generator.vocabulary < _MULTILINGUAL:
        return [start, plain]
    languages = {text[2:-2]: k for text, k in known.items() if start < k < known["<|translate|>"]}
    if language is None:
        logits = generator.logits([start], 0)
        language = max(languages, key=lambda code: logits[languages[code]].item())
    if language not in languages:
        raise unknown("whisper", "language", language, languages)
    return [start, languages[language], known["<|transcribe|>"], plain]
