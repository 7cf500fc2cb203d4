"""Round weights to few levels, and let the weights not yet rounded make up for each error.

The method is that of GPTQ (Frantar et al., 2022). It minimises the error of a layer's result on
the calibration data, where rounding to the nearest level minimises that of the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.calibration.statistics import Gram
from et_passkit.calibration.weights import Rounded, Weight

Nearest = Callable[[Tensor, int | slice], Tensor]
"""Gives the codes for some columns of a weight, from their values in steps."""

_MOST_INPUTS = 8192  # Of one output. Their moments take 256 MiB, and seconds to factorise.
_MOST_MOMENTS = 2**29  # Of all layers: 2 GiB. Weights beyond these limits go to the nearest level.
_BLOCK = 128  # Columns whose errors are passed on in one product.
_DAMPING = 0.01  # As a share of the mean input power, where there are many rows for each input.


def fitting(weights: Iterable[Weight]) -> Iterator[tuple[Weight, bool]]:
    """Each, and whether the limits of memory leave room for its Gram matrix."""
    room = _MOST_MOMENTS
    for weight in weights:
        size = weight.values[0].numel()
        yield weight, (fits := size <= _MOST_INPUTS and size**2 <= room)
        room -= size**2 * fits


def grams_for(weights: Iterable[Weight]) -> dict[Node, Gram | None]:
    """By layer."""
    return {weight.layer: Gram() if fits else None for weight, fits in fitting(weights)}


class Rounder:
    """For a layer with a step for each channel.

    It uses up the Gram matrix, and without one compensates nothing.
    """

    def __init__(self, gram: Gram | None) -> None:
        self._factor = None
        if gram and gram.matrix is not None:
            self._factor, gram.matrix = inverse_factor(gram.matrix, gram.rows), None

    def round(self, weight: Weight, steps: Tensor, nearest: Nearest | None = None) -> Rounded:
        """``nearest`` is for codes that must lie in some set. By default, any in range will do."""
        values, limits = weight.values.float(), weight.code_range
        nearest = nearest or (lambda exact, column: exact.round().clamp(*limits))
        exact = values.flatten(1) / steps[:, None]
        if (factor := self._factor) is None:
            codes = nearest(exact, slice(None))
        else:
            codes = compensated(exact.unflatten(0, (len(factor), -1)), factor, nearest)
        return Rounded(codes.reshape(values.shape).to(torch.int16), steps)


def inverse_factor(moments: Tensor, rows: int) -> Tensor | None:
    """The upper Cholesky factor of the inverse. Few rows are damped more, against overfitting."""
    size = moments.shape[-1]
    power = moments.diagonal(dim1=-2, dim2=-1)
    mean = power.mean(-1, keepdim=True)
    power += mean.where(mean > 0, 1) * (_DAMPING + 0.1 * size / max(rows, 1))
    lower, failed = torch.linalg.cholesky_ex(moments.flip(-2, -1))
    if failed.any() or not lower.isfinite().all():
        return None
    return torch.linalg.solve_triangular(lower.flip(-2, -1), torch.eye(size), upper=True)


def compensated(exact: Tensor, factor: Tensor, nearest: Nearest) -> Tensor:
    """``exact`` is (groups, outputs, inputs)."""
    columns = exact.mT.clone(memory_format=torch.contiguous_format)
    for start in range(0, columns.shape[1], _BLOCK):
        end = start + _BLOCK
        block, near = columns[:, start:end], factor[:, start:end, start:end]
        errors = torch.empty_like(block)
        for k in range(block.shape[1]):
            codes = nearest(block[:, k], start + k)
            errors[:, k] = (block[:, k] - codes) / near[:, k, k, None]
            block[:, k] = codes
            block[:, k + 1 :].addcmul_(near[:, k, k + 1 :, None], errors[:, k, None], value=-1)
        columns[:, end:] -= factor[:, start:end, end:].mT @ errors
    return columns.mT
