"""Operators that pick fixed positions along some axes: pads, rolls, strides and nearest resizes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Program, arguments, is_static, normalize_axis, op_name, operand, shape

PICKING = ("index", "index_select", "slice", "upsample_nearest2d")
Picks = dict[int, list[int]]
"""For each axis that changes, the operand's position that each of the result's has."""


def picks_of(node: Node, program: Program) -> Picks | None:
    name, args = op_name(node), arguments(node)
    if name not in PICKING:
        return None
    sizes, rank = shape(operand(node)), len(shape(operand(node)))
    if name == "upsample_nearest2d":
        return _resized(node) if is_static(*sizes[2:], *shape(node)[2:]) else None
    if name == "index":
        given = [(axis, index) for axis, index in enumerate(args["indices"]) if index is not None]
    else:
        given = [(normalize_axis(args["dim"], rank), args.get("index"))]
    (axis, index), *others = given
    if others or not is_static(sizes[axis]) or len(shape(node)) != rank:
        return None
    if name == "slice":
        is_fixed = len(node.all_input_nodes) == 1
        span = slice(args["start"], args["end"], args["step"])
        return {axis: list(range(sizes[axis])[span])} if is_fixed else None
    known = program.constant(index)
    if known is None or known.dim() != 1 or known.dtype not in (torch.int32, torch.int64):
        return None
    is_inside = bool(((-sizes[axis] <= known) & (known < sizes[axis])).all())
    return {axis: (known % sizes[axis]).tolist()} if is_inside else None


def _resized(node: Node) -> Picks | None:
    """Read off the operator, whose rounding of a fractional factor is its own."""
    if len(node.all_input_nodes) > 1:
        return None
    height, width = shape(operand(node))[2:]

    def resized(ramp: Tensor) -> Tensor:
        image = ramp.float().expand(1, 1, height, width).contiguous()
        return node.target(image, *node.args[1:], **node.kwargs)[0, 0].long()  # type: ignore[operator]

    down, across = resized(torch.arange(height)[:, None]), resized(torch.arange(width))
    return {2: down[:, 0].tolist(), 3: across[0].tolist()}


def runs(positions: Sequence[int]) -> list[range]:
    """The stretches in which positions count up by one."""
    by_offset = itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0])
    stretches = ([position for _, position in pairs] for _, pairs in by_offset)
    return [range(stretch[0], stretch[-1] + 1) for stretch in stretches]


def sliced(axis: int, positions: Sequence[int], x: Tensor) -> Tensor:
    """Unlike the NPUs' `take`, it has no strides and repeats no slice: XNNPACK takes neither."""
    if list(positions) == list(range(x.shape[axis])):
        return x
    parts = [x.narrow(axis, run.start, len(run)) for run in runs(positions)]
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]
