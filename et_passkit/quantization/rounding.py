"""Round weights to few levels, and let the weights not yet rounded make up for each error.

The method is that of GPTQ (Frantar et al., 2022). It minimises the error of a layer's result on
the calibration data, where rounding to the nearest level minimises that of the weights.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine.ops import arguments, op_name
from et_passkit.engine.program import Program
from et_passkit.quantization.unrounded import rounding_only_at
from et_passkit.quantization.weights import Rounded, Weight
from et_passkit.verification.evaluator import CannotRun
from et_passkit.verification.interpreter import Eager

Nearest = Callable[[Tensor, int | slice], Tensor]
"""Gives the codes for some columns of a weight, from their values in steps."""

_MOST_INPUTS = 8192  # Of one output. Their moments take 256 MiB, and seconds to factorise.
_MOST_MOMENTS = 2**29  # Of all layers: 2 GiB. Weights beyond these limits go to the nearest level.
_MOST_ROWS = 1024  # Of one batch. Neighbouring pixels say much the same.
_BLOCK = 128  # Columns whose errors are passed on in one product.
_DAMPING = 0.01  # As a share of the mean input power, where there are many rows for each input.


class Rounder:
    """Knows how the inputs of some layers go together."""

    def __init__(
        self, program: Program, weights: Iterable[Weight], batches: Iterable[Sequence[Any]]
    ) -> None:
        watched, room = dict[Node, str](), _MOST_MOMENTS
        for weight in weights:
            size = weight.values[0].numel()
            if size <= _MOST_INPUTS and size**2 <= room:
                watched[weight.layer], room = weight.name, room - size**2
        moments: dict[str, Tensor] = {}
        counts = dict.fromkeys(watched.values(), 0)

        def watch(node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
            if (name := watched.get(node)) and (rows := _rows(node, operands)) is not None:
                if name not in moments:
                    moments[name] = rows.new_zeros(len(rows), *[rows.shape[-1]] * 2)
                moments[name].baddbmm_(rows.mT, rows)
                counts[name] += rows.shape[1]
            return result

        run = Eager(program, rounding_only_at(program, ()).with_hook(watch))
        with contextlib.suppress(CannotRun):  # The nearest level is right too, if less accurate.
            for batch in batches if watched else ():
                run(batch)
        self._factors = {name: _factor(moments.pop(name), counts[name]) for name in list(moments)}

    def round(self, weight: Weight, steps: Tensor, nearest: Nearest | None = None) -> Rounded:
        """``nearest`` is for codes that must lie in some set. By default, any in range will do."""
        values, limit = weight.values.float(), weight.largest_code
        nearest = nearest or (lambda exact, column: exact.round().clamp(-limit, limit))
        exact = values.flatten(1) / steps[:, None]
        if (factor := self._factors.get(weight.name)) is None:
            codes = nearest(exact, slice(None))
        else:
            codes = _compensated(exact.unflatten(0, (len(factor), -1)), factor, nearest)
        return Rounded(codes.reshape(values.shape).to(torch.int16), steps)


def _rows(layer: Node, operands: Mapping[Node, Any]) -> Tensor | None:
    """What the weights multiply, as (groups, rows, inputs)."""
    args = arguments(layer)
    x, kernel = operands[args["input"]].float(), operands[args["weight"]].shape[2:]
    if op_name(layer) == "linear":
        rows = x.reshape(1, -1, x.shape[-1])
    elif len(kernel) <= 2 and x.dim() == len(kernel) + 2:
        if isinstance(padding := args["padding"], str):  # Near enough, where the sides differ.
            spans = (max(args["dilation"]) * (size - 1) for size in kernel)
            padding = [(span + 1) // 2 * (padding == "same") for span in spans]
        settings: tuple[Any, ...] = kernel, args["dilation"], padding, args["stride"]
        if len(kernel) == 1:
            x = x.unsqueeze(2)
            settings = tuple((k, *own) for k, own in zip((1, 1, 0, 1), settings, strict=True))
        patches = functional.unfold(x, *(tuple(own) * (2 // len(own)) for own in settings))
        rows = patches.unflatten(1, (args["groups"], -1)).permute(1, 0, 3, 2).flatten(1, 2)
    else:
        return None
    if rows.shape[1] > _MOST_ROWS:
        order = torch.randperm(rows.shape[1], generator=torch.Generator().manual_seed(0))
        rows = rows[:, order[:_MOST_ROWS]]
    return rows


def _factor(moments: Tensor, rows: int) -> Tensor | None:
    """The upper Cholesky factor of the inverse. Few rows are damped more, against overfitting."""
    size = moments.shape[-1]
    power = moments.diagonal(dim1=-2, dim2=-1)
    mean = power.mean(-1, keepdim=True)
    power += mean.where(mean > 0, 1) * (_DAMPING + 0.1 * size / max(rows, 1))
    lower, failed = torch.linalg.cholesky_ex(moments.flip(-2, -1))
    if failed.any() or not lower.isfinite().all():
        return None
    return torch.linalg.solve_triangular(lower.flip(-2, -1), torch.eye(size), upper=True)


def _compensated(exact: Tensor, factor: Tensor, nearest: Nearest) -> Tensor:
    """``exact`` is in steps, as (groups, outputs, inputs)."""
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
