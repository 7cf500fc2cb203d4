"""Operators as people write them by hand, most of them before a layer that an NPU takes."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.zoo import Apply, block_first_space_to_depth, strided_slices

Maker = Callable[[], nn.Module]
IMAGE, SQUARE, TOKENS = (1, 16, 48, 64), (1, 16, 64, 64), (1, 128, 64)


class PowerNorm(nn.Module):
    """RMS norm when the power is 2."""

    def __init__(self, power: int) -> None:
        super().__init__()
        self.power = power
        self.weight = nn.Parameter(torch.rand(64) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(self.power).mean(-1, keepdim=True) + 1e-6))


def space_to_depth(x: Tensor) -> Tensor:
    n, c, h, w = x.shape
    blocks = x.view(n, c, h // 2, 2, w // 2, 2).permute(0, 1, 3, 5, 2, 4)
    return blocks.contiguous().view(n, 4 * c, h // 2, w // 2)


def depth_to_space(x: Tensor) -> Tensor:
    n, c, h, w = x.shape
    return x.view(n, c // 4, 2, 2, h, w).permute(0, 1, 4, 2, 5, 3).reshape(n, c // 4, 2 * h, 2 * w)


def erf_gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))


def then_conv(function: Callable[[Tensor], Tensor], channels: int) -> Maker:
    return lambda: nn.Sequential(Apply(function), nn.Conv2d(channels, 16, 3, padding=1))


def then_linear(make: Maker) -> Maker:
    return lambda: nn.Sequential(make(), nn.Linear(64, 64))


HANDWRITTEN: dict[str, tuple[Maker, tuple[int, ...]]] = {
    "space_to_depth": (then_conv(space_to_depth, 64), IMAGE),
    "block_first_space_to_depth": (then_conv(block_first_space_to_depth, 64), SQUARE),
    "block_first_without_conv": (
        lambda: Apply(lambda x: block_first_space_to_depth(x.relu())),
        SQUARE,
    ),
    "focus": (then_conv(strided_slices, 64), IMAGE),
    "depth_to_space": (then_conv(depth_to_space, 4), IMAGE),
    "erf_gelu": (then_linear(lambda: Apply(erf_gelu)), TOKENS),
    "rms_norm": (then_linear(lambda: PowerNorm(2)), TOKENS),
    "fourth_power_norm": (then_linear(lambda: PowerNorm(4)), TOKENS),
}
