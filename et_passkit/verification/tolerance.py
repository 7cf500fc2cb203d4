"""Compare two tensors, element by element, under an allowance."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from et_passkit.verification.samples import widened

# The difference that is accepted without asking how much the program rounds, in units of the
# type's epsilon. A reordered sum of n terms drifts by about √n, so this covers 4,096 of them.
_PLAINLY_ROUNDING, _PLAINLY_ROUNDING_IN_HALF_PRECISION = 64, 1
# A tensor's typical size is its root mean square, but at most this many times its median, so that
# the huge fill value of a mask does not excuse everything else. For normal values the ratio is 1.5.
_OUTLIER_RATIO = 16
_MEDIAN_SAMPLE = 4096  # Enough to find a median to a few percent.


@dataclass(frozen=True)
class Violation:
    """The worst of the elements that moved further than they may."""

    error: float
    allowed: float
    count: int
    total: int

    def __str__(self) -> str:
        return (
            f"by up to {self.error:.3g} (allowed {self.allowed:.3g}) "
            f"in {self.count} of {self.total} values"
        )


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """float32 has every kernel, and comparing in it takes half the time."""
    return tensor if tensor.dtype == torch.float32 else widened(tensor)


def distance(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """Elementwise error. Equal infinities and NaNs are 0 apart, unequal ones infinitely far."""
    expected, actual = comparable(expected), comparable(actual)
    if not is_inexact(expected):  # Large integers may differ and yet be the same double.
        return (expected.double() - actual.double()).abs().clamp(min=1) * (expected != actual)
    error = (expected - actual).abs()
    if not error.sum().isnan():
        return error
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    return error.nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def violation(expected: torch.Tensor, actual: torch.Tensor, allowed: Any) -> Violation | None:
    error = distance(expected, actual)
    allowed = torch.as_tensor(allowed, dtype=error.dtype).expand_as(error)
    beyond = error > allowed
    if not beyond.any():
        return None
    worst = error[beyond].argmax()
    counts = int(beyond.sum()), beyond.numel()
    return Violation(float(error[beyond][worst]), float(allowed[beyond][worst]), *counts)


def plain_allowance(expected: torch.Tensor, cancels: bool = True, stated_error: float = 0) -> Any:
    """The last few bits of each value and, where terms may cancel, of the tensor's typical size.

    A ``stated_error`` is relative to the value or to that size, whichever is larger.
    """
    if not is_inexact(expected):
        return 0.0
    limits, size = torch.finfo(expected.dtype), magnitude(expected)
    units = _PLAINLY_ROUNDING_IN_HALF_PRECISION if limits.bits < 32 else _PLAINLY_ROUNDING
    usual = typical(size) if cancels or stated_error else 0.0
    allowed = units * limits.eps * (size + (usual * cancels + limits.tiny))
    return allowed + stated_error * size.clamp(min=usual) if stated_error else allowed


def magnitude(tensor: torch.Tensor) -> torch.Tensor:
    """Absolute values, with 0 for those that are not finite."""
    return comparable(tensor).abs().nan_to_num_(0, 0, 0)


def typical(sizes: torch.Tensor) -> float:
    """The usual size among some magnitudes."""
    sizes = sizes.flatten()
    # An odd step, so that the sample does not keep to one channel or column.
    some = sizes[:: len(sizes) // _MEDIAN_SAMPLE | 1]
    nonzero = some[some > 0] if some.any() else sizes[sizes > 0]
    if not nonzero.numel():
        return 0.0
    root_mean_square = torch.linalg.vector_norm(sizes, dtype=torch.float64) / len(sizes) ** 0.5
    return min(float(root_mean_square), _OUTLIER_RATIO * float(nonzero.median()))
