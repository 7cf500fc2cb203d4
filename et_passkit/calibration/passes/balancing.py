"""The scale for each channel with which rounding does the least harm to a model's outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# A range is taken as this norm of its channels' reaches. The largest alone would let every channel
# fill the range, and be clipped by the next input that differs.
_NORM = 3.0
_STEPS = 30
_WIDEST = 256.0  # The most by which a scale differs from the median.


@dataclass(frozen=True)
class Rounding:
    """One place where rounding adds noise, for channels that are divided by ``scales``.

    A value has one step, which follows its widest channel, and amplified channels suffer less from
    it. A layer's weights have a step for each output, and there amplified channels suffer more.

    Attributes:
        reaches: What each step must cover: a row for each step, and a column for each channel.
        harms: For each step, the outputs' noise if it covered 1.
        exposures: How much each channel adds to that.
        sign: 1 if the reaches are weights, which grow with the scales, and else -1.
    """

    reaches: Tensor
    harms: Tensor
    exposures: Tensor
    sign: int


def balanced(roundings: Sequence[Rounding]) -> tuple[Tensor, float]:
    """The scales, and by how much they lower the noise. The noise is convex in their logarithms."""
    powers = [rounding.reaches.double() ** _NORM for rounding in roundings]
    scales, noises = torch.ones(powers[0].shape[1], dtype=torch.float64), []
    for _ in range(_STEPS):
        noise, slopes = 0.0, {1: torch.zeros_like(scales), -1: torch.zeros_like(scales)}
        for one, power in zip(roundings, powers, strict=True):
            stretch, exposed = (
                scales ** (one.sign * _NORM),
                one.exposures * scales ** (-2 * one.sign),
            )
            sums = power @ stretch + torch.finfo(torch.float32).tiny
            steps = one.harms * sums ** (2 / _NORM)
            noise += float(steps.sum() * exposed.sum())
            slopes[one.sign] += (steps / sums) @ power * stretch * exposed.sum()
            slopes[-one.sign] += steps.sum() * exposed
        noises.append(noise)
        scales = scales * (slopes[-1] / slopes[1]).nan_to_num(1).clamp(1e-3, 1e3) ** (
            1 / (_NORM + 2)
        )
        scales = (scales / scales.median()).clamp(1 / _WIDEST, _WIDEST)
    return scales.float(), noises[0] - noises[-1]
