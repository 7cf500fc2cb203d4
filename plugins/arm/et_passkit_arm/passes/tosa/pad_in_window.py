"""``arm.pad_in_window``"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    is_static,
    op_name,
    operand,
    require,
    shape,
    value,
)
from et_passkit_arm.passes.tosa import nodes
from et_passkit_arm.planning.limits import MAX_STRIDE

_POOL = "tosa.MAX_POOL2D"
_SPATIAL = (1, 2)


@dataclass(frozen=True)
class Route:
    """How one spatial axis of a window's input comes from a pad.

    Attributes:
        axes: Where it lies in the input, in each tensor before that, and last in the pad.
        sides: The padding that is left of it in the input.
    """

    axes: tuple[int, ...]
    sides: tuple[int, int]


@dataclass(frozen=True)
class PaddedWindow:
    """``moves`` lead from the window's input back to the pad, which is the last."""

    window: Node
    moves: list[Node]
    routes: list[Route]

    @property
    def position(self) -> int:
        """Of the argument with the window's own padding."""
        return 3 if op_name(self.window) == _POOL else 4

    @property
    def padding(self) -> list[int]:
        own: Any = self.window.args[self.position]
        sides = list(own)
        for route in self.routes:
            for end, amount in enumerate(route.sides):
                sides[2 * (route.axes[0] - 1) + end] += amount
        return sides

    @property
    def geometry(self) -> tuple[Any, Any]:
        """The pixels that a window spans along each axis, and its strides."""
        args: Any = self.window.args
        if op_name(self.window) == _POOL:
            return args[1], args[2]
        first = 0 if op_name(self.window) == nodes.DEPTHWISE else 1
        kernel = shape(args[1])[first : first + 2]
        return [(k - 1) * d + 1 for k, d in zip(kernel, args[5], strict=True)], args[3]


class PadInWindow(Rewrite[PaddedWindow]):
    """A TOSA window pads each side by its own amount, for free. ATen's cannot, and a pad is a copy.

    conv(pad(x, bottom, right), w)  ->  conv(x, w, pad=[0, bottom, 0, right])
    """

    anchors = (*nodes.CONVOLUTIONS, _POOL)
    verb = "given its padding"

    def match(self, node: Node, program: Program) -> PaddedWindow | None:
        moves = [operand(node)]
        while op_name(moves[-1]) in ("tosa.SLICE", "tosa.RESHAPE", "tosa.TRANSPOSE"):
            moves.append(operand(moves[-1]))
        if op_name(moves[-1]) != "tosa.PAD":
            return None
        sizes = (size for move in moves for size in (*shape(move), *shape(operand(move))))
        require(is_static(*sizes), "its sizes are dynamic")
        routes = [route for axis in _SPATIAL if (route := _route(moves, axis))]
        return PaddedWindow(node, moves, routes) if routes else None

    def check(self, found: PaddedWindow, program: Program) -> None:
        fill, dtype = found.moves[-1].kwargs["value"], value(found.moves[-1]).dtype
        if op_name(found.window) == _POOL:
            least = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
            require(fill == least, "the pad's value could be a window's maximum")
        else:
            require(fill == nodes.input_zero_point(found.window), "it is not zeros")
        spans, strides = found.geometry
        require(max(strides) <= MAX_STRIDE, f"the chip cannot pad at a stride above {MAX_STRIDE}")
        require(
            all(side < spans[k // 2] for k, side in enumerate(found.padding)),
            "some windows would hold nothing but padding",
        )

    def replace(self, found: PaddedWindow, edit: Editor) -> None:
        *moves, pad = found.moves
        amounts, result = nodes.sizes_at(pad, 1), operand(pad)
        lengths = [shape(result)[route.axes[-1]] for route in found.routes]
        for route in found.routes:
            amounts[2 * route.axes[-1] : 2 * route.axes[-1] + 2] = 0, 0
        if any(amounts):
            result = nodes.call_again(edit, pad, {1: nodes.shape_node(edit, amounts)})
        for step, move in reversed(list(enumerate(moves))):
            sizes = list(shape(move))
            for route, length in zip(found.routes, lengths, strict=True):
                sizes[route.axes[step]] = length
            if op_name(move) == "tosa.TRANSPOSE":
                result = nodes.call_again(edit, move, {0: result})
            elif op_name(move) == "tosa.RESHAPE":
                result = nodes.reshaped(edit, result, sizes)
            elif tuple(sizes) != shape(result):
                result = nodes.call_again(edit, move, {0: result, 2: nodes.shape_node(edit, sizes)})
        changes = {0: result, found.position: found.padding}
        edit.replace(found.window, nodes.call_again(edit, found.window, changes))


def _route(moves: list[Node], axis: int) -> Route | None:
    """None if the axis is not padded, or is merged or cut into on its way."""
    axes, length = [axis], shape(moves[0])[axis]
    for move in moves[:-1]:
        if (earlier := _earlier_axis(move, axes[-1])) is None:
            return None
        axes.append(earlier)
    before, after = nodes.sizes_at(moves[-1], 1)[2 * axes[-1] : 2 * axes[-1] + 2]
    left_after = length - before - shape(operand(moves[-1]))[axes[-1]]
    return (
        Route(tuple(axes), (before, left_after)) if (before or after) and left_after >= 0 else None
    )


def _earlier_axis(move: Node, axis: int) -> int | None:
    if op_name(move) == "tosa.TRANSPOSE":
        order: Any = move.args[1]
        return order[axis]
    if op_name(move) == "tosa.SLICE":
        return None if nodes.sizes_at(move, 1)[axis] else axis
    old, new = shape(operand(move)), shape(move)
    wanted = math.prod(new[:axis]), new[axis]
    return next((k for k in range(len(old)) if (math.prod(old[:k]), old[k]) == wanted), None)
