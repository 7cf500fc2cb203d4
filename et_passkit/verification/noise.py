"""The signal-to-quantization-noise ratio (SQNR), for two runs that round differently."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

EXACT_DB = 200.0
"""Stands for no error at all, which JSON could not hold. Its negative stands for no resemblance."""


@dataclass
class Noise:
    """Sums over one tensor's values in any number of calls.

    What the reference has no finite number for is left out, since no scale could cover it.
    """

    count: int = 0
    signal: float = 0.0
    noise: float = 0.0
    power: float = 0.0

    def add(self, expected: torch.Tensor, actual: torch.Tensor) -> Noise:
        self.count += expected.numel()
        if expected.shape != actual.shape:
            self.noise = math.inf
            return self
        expected, actual = _real(expected), _real(actual)
        if not expected.sum().isfinite():
            finite = expected.isfinite()
            expected, actual = expected[finite], actual[finite]
        error = expected - actual
        self.signal += float(expected @ expected)
        self.noise += float((error @ error).nan_to_num(math.inf, math.inf))
        self.power += float(actual @ actual)
        return self

    @property
    def sqnr_db(self) -> float:
        if not self.noise:
            return EXACT_DB
        ratio = self.signal / self.noise
        return max(-EXACT_DB, min(10 * math.log10(ratio), EXACT_DB)) if ratio > 0 else -EXACT_DB

    @property
    def cosine(self) -> float:
        if not (0 < self.noise < math.inf and self.signal and self.power):
            return float(not self.noise)
        product = (self.signal + self.power - self.noise) / 2
        return max(-1.0, min(product / math.sqrt(self.signal * self.power), 1.0))


def sqnr_db(expected: torch.Tensor, actual: torch.Tensor) -> float:
    return Noise().add(expected, actual).sqnr_db


def noise_of(sqnr_db: float) -> float:
    """As a share of the signal's power. Independent errors add up in this form."""
    return 10 ** (-sqnr_db / 10)


def decibels(noise: float) -> float:
    """The inverse of `noise_of`."""
    return min(-10 * math.log10(noise), EXACT_DB) if noise > 0 else EXACT_DB


def _real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.detach().double().flatten()
