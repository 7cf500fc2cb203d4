"""Generate tokens with a ``.pte`` that `lower` has made of a decoder, or of whisper."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from et_passkit.accuracy.runtime import loaded_program
from et_passkit.contracts.errors import PasskitError, one_line

_HOW = "Make one with 'et-passkit lower hf:NAME'."


@dataclass
class Pace:
    """Of the latest text: the prompt, and the calls after it."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    steps: int = 0
    step_seconds: float = 0.0

    def __str__(self) -> str:
        prefill = f"{self.prompt_tokens / self.prompt_seconds:,.1f} tokens a second"
        decode = f", then {self.steps:,} at {self.steps / (self.step_seconds or 1):,.1f}"
        return f"{self.prompt_tokens:,} tokens of prompt at {prefill}{decode * bool(self.steps)}"


class Generator:
    """``forward`` or ``decode`` takes tokens and positions. Whisper also has ``encode``."""

    def __init__(self, file: Path) -> None:
        try:
            self._program = loaded_program(file)
        except RuntimeError as error:
            raise PasskitError(f"{file} is no program ({one_line(error)}). {_HOW}") from error
        names = self._program.method_names
        self.listens = "encode" in names
        self.context, *_ = self._constant(
            "get_max_context_len", *self._constant("get_max_seq_len"), 0
        )
        if not self.context or (name := "decode" if self.listens else "forward") not in names:
            raise PasskitError(f"{file} has no decoder that states its context. {_HOW}")
        self._step, self.ends = self._program.load_method(name), self._constant("get_eos_ids")
        self.vocabulary = self._step.metadata.output_tensor_meta(0).sizes()[-1]
        self._at_once, self._positions = (
            self._step.metadata.input_tensor_meta(k).sizes()[-1] for k in range(2)
        )
        self._memory: list[Tensor] = []
        self.pace = Pace()

    @property
    def spectrogram_shape(self) -> tuple[int, ...]:
        return tuple(self._program.metadata("encode").input_tensor_meta(0).sizes())

    def hear(self, spectrogram: Tensor) -> None:
        self._memory = self._program.load_method("encode").execute([spectrogram.contiguous()])

    def logits(self, tokens: Sequence[int], position: int) -> Tensor:
        """Of the token after these, of which the first stands at ``position``."""
        for start in range(0, len(tokens), self._at_once):
            own = torch.tensor([tokens[start : start + self._at_once]])
            positions = position + start + torch.arange(min(own.shape[1], self._positions))
            result, *_ = self._step.execute([own, positions, *self._memory])
        return result.reshape(-1, self.vocabulary)[-1]

    def tokens(
        self, prompt: Sequence[int], most: int | None = None, temperature: float = 0, seed: int = 0
    ) -> Iterator[int]:
        """Until one that ends a text, or the end of the context."""
        if not 0 < len(prompt) < self.context:
            raise PasskitError(
                f"The prompt has {len(prompt):,} tokens, and the context holds {self.context:,}. "
                f"Give from 1 to {self.context - 1:,}, or lower with a larger --context."
            )
        if max(prompt) >= self.vocabulary:
            raise PasskitError(
                f"The prompt has the token {max(prompt):,}, and the model knows "
                f"{self.vocabulary:,}. Give the model's own tokenizer."
            )
        draws, self.pace = torch.Generator().manual_seed(seed), Pace(len(prompt))
        given, position = list(prompt), 0
        for _ in range(min(most or self.context, self.context - len(prompt))):
            started = time.perf_counter()
            token = _chosen(self.logits(given, position), temperature, draws)
            seconds = time.perf_counter() - started
            if position:
                self.pace.steps, self.pace.step_seconds = (
                    self.pace.steps + 1,
                    self.pace.step_seconds + seconds,
                )
            else:
                self.pace.prompt_seconds = seconds
            if token in self.ends:
                return
            yield token
            given, position = [token], position + len(given)

    def _constant(self, name: str, *usual: Any) -> list[Any]:
        has_it = name in self._program.method_names
        return self._program.load_method(name).execute([]) if has_it else list(usual)


def _chosen(logits: Tensor, temperature: float, draws: torch.Generator) -> int:
    if not temperature:
        return int(logits.numpy().argmax())  # torch takes twenty times as long.
    return int((logits / temperature).softmax(0).multinomial(1, generator=draws))
