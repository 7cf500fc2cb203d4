"""``xnnpack.slice_picks``"""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.builtin.xnnpack.passes.floats import is_live_float
from et_passkit.builtin.xnnpack.passes.picks import PICKING, Picks, picks_of, runs, sliced
from et_passkit.builtin.xnnpack.passes.runs import view_sizes
from et_passkit.builtin.xnnpack.passes.storage import TO_FIRST, TO_LAST
from et_passkit.engine import Editor, Program, Rewrite, arguments, op_name, operand, require
from et_passkit.passes.axis_steps import Step, progressions
from et_passkit.passes.legalising import substitute_results

_MOST_SLICES = 16


class SlicePicks(Rewrite[tuple[Node, Step]]):
    """XNNPACK gathers nothing, and slices only in steps of one.

    a reflected pad, a roll      ->  slices and a cat
    x[..., ::2]                  ->  x.view(-1, 2)[:, :1]
    a nearest resize by 2, 3...  ->  x.view(rows, 1, columns, 1, channels) * ones(2, 1, 2, 1)
    """

    anchors = PICKING
    verb = "delegated"

    def match(self, node: Node, program: Program) -> tuple[Node, Step] | None:
        if arguments(node).get("step") == 1 or not is_live_float(node, program):
            return None
        picks, sizes = picks_of(node, program), view_sizes(operand(node))
        if not picks or not all(picks.values()):
            return None
        factors = _factors(picks, sizes)
        if op_name(node) == "upsample_nearest2d":
            require(factors, "it does not repeat each pixel alike")
            require(sizes[1] != -1, "its channels are dynamic")
            return node, partial(_repeated_pixels, sizes, factors)
        ((axis, positions),) = picks.items()
        require(-1 not in sizes, "XNNPACK slices no tensor of dynamic size")
        if factors:
            return node, partial(_repeated, axis, factors[0])
        if len(ranges := progressions(positions)) == 1 and ranges[0].step > 1:
            return node, partial(_strided, axis, ranges[0])
        require(len(runs(positions)) <= _MOST_SLICES, f"it would take over {_MOST_SLICES} slices")
        return node, partial(sliced, axis, positions)

    def replace(self, found: tuple[Node, Step], edit: Editor) -> None:
        node, step = found
        substitute_results(edit, node, [edit.emit(step, operand(node))])


def _factors(picks: Picks, sizes: list[int]) -> list[int]:
    """How often each position is repeated along each axis. Empty if that varies."""
    factors = [len(positions) // sizes[axis] for axis, positions in picks.items()]
    is_even = all(
        positions == sorted([*range(sizes[axis])] * factor)
        for (axis, positions), factor in zip(picks.items(), factors, strict=True)
    )
    return factors if is_even else []


def _repeated_pixels(sizes: list[int], factors: list[int], image: Tensor) -> Tensor:
    (batch, channels, height, width), (down, across) = sizes, factors
    pixels = image.permute(TO_LAST).reshape(-1, 1, width, 1, channels)
    repeated = pixels * torch.ones(down, 1, across, 1)
    return repeated.reshape(batch, height * down, width * across, channels).permute(TO_FIRST)


def _repeated(axis: int, factor: int, x: Tensor) -> Tensor:
    after = x.shape[axis + 1 :]
    repeated = x.reshape(-1, 1, math.prod(after)) * torch.ones(factor, 1)
    return repeated.reshape(*x.shape[:axis], -1, *after)


def _strided(axis: int, positions: range, x: Tensor) -> Tensor:
    after, span = x.shape[axis + 1 :], len(positions) * positions.step
    if (missing := span - x.shape[axis]) > 0:
        x = functional.pad(x, [0, 0] * len(after) + [0, missing])
    start, inner = min(positions.start, x.shape[axis] - span), math.prod(after)
    steps = sliced(axis, range(start, start + span), x).reshape(-1, positions.step * inner)
    return steps.narrow(1, (positions.start - start) * inner, inner).reshape(
        *x.shape[:axis], -1, *after
    )
