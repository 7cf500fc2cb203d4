"""``arm.gather_patches``"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import (
    Blocks,
    Convolution,
    Editor,
    Movement,
    Program,
    Rewrite,
    float_weight,
    movements_into,
    require,
    shape,
    users,
)
from et_passkit_arm.storage import (
    MAX_STRIDE,
    channels_first,
    channels_last,
    reinterpret,
    require_plain,
)

aten = torch.ops.aten


@dataclass(frozen=True)
class Gathered:
    """A convolution that reads a space-to-depth which was too coarse to fold into it."""

    conv: Convolution
    movement: Movement
    blocks: Blocks


class GatherPatches(Rewrite[Convolution | Gathered]):
    """Above a stride of 3, Vela runs a convolution once for each output pixel.

        conv(x, w, stride=p)  ->  conv(gather(x, p), w as 1x1)

    With channels innermost, each row of a patch is contiguous, so the gather is one concatenation
    of ``p`` slices. A space-to-depth of such a size is given the same form.
    """

    anchors = ("convolution",)
    verb = "gathered"

    def match(self, node: Node, program: Program) -> Convolution | Gathered | None:
        conv = Convolution.at(node)
        if conv is None or conv.transposed or len(conv.kernel) > 2:
            return None
        if max(conv.stride) > MAX_STRIDE:
            return conv
        for movement in movements_into(conv.input):
            if blocks := movement.space_to_depth():
                done = blocks.rows == 1 or movement.operators[-2:] == ["cat", "permute"]
                return None if done else Gathered(conv, movement, blocks)
        return None

    def check(self, found: Convolution | Gathered, program: Program) -> None:
        conv = found.conv if isinstance(found, Gathered) else found
        require_plain(conv.input)
        require(conv.groups == 1, "it is grouped")
        float_weight(conv.weight, program)
        if isinstance(found, Gathered):
            require(len(users(conv.input)) == 1, "the gathered tensor is also used elsewhere")
            found.movement.require_replaceable(program, at=conv.node)
        else:
            require(max(conv.dilation) == 1, "it is dilated")
            require(math.prod(shape(conv.node)[2:]) > 1, "it has one output pixel")

    def replace(self, found: Convolution | Gathered, edit: Editor) -> None:
        if isinstance(found, Gathered):
            self._respell(found, edit)
        else:
            self._unstride(found, edit)

    @staticmethod
    def _respell(found: Gathered, edit: Editor) -> None:
        rows, columns = found.blocks.rows, found.blocks.columns
        weight = float_weight(found.conv.weight, edit.program)
        weight = weight[:, torch.tensor(found.blocks.order).argsort()]
        weight = weight.unflatten(1, (-1, rows * columns)).transpose(1, 2).flatten(1, 2)
        gathered = gather(edit, found.movement.source, (rows, columns))
        found.conv.replace(edit, input=gathered, weight=weight)

    @staticmethod
    def _unstride(conv: Convolution, edit: Editor) -> None:
        assert conv.padding is not None  # "same" padding has a stride of 1.
        patch = tuple(stride if stride > MAX_STRIDE else 1 for stride in conv.stride)
        x, weight = conv.input, float_weight(conv.weight, edit.program)
        padding, margins = list(conv.padding), list[int]()
        for axis, side in enumerate(patch):
            size, taps = shape(x)[2 + axis], math.ceil(conv.kernel[axis] / side)
            spare = [0, 0] * (len(patch) - 1 - axis) + [0, taps * side - conv.kernel[axis]]
            weight = functional.pad(weight, spare)
            before = conv.padding[axis]
            after = (shape(conv.node)[2 + axis] - 1 + taps) * side - size - before
            if side == 1 or (before == after and before % side == 0):
                padding[axis], before, after = before // side, 0, 0
            else:
                padding[axis] = 0
            if after < 0:
                x = edit.call(aten.slice.Tensor, x, 2 + axis, 0, size + after)
            margins = [before, max(after, 0), *margins]
        if any(margins):
            x = edit.call(aten.pad.default, x, margins)
        conv.replace(
            edit,
            input=gather(edit, x, patch),
            weight=_gathered(weight, patch),
            stride=tuple(stride // side for stride, side in zip(conv.stride, patch, strict=True)),
            padding=tuple(padding),
        )


def gather(edit: Editor, x: Node, patch: tuple[int, ...]) -> Node:
    """Each patch as one pixel, whose channels count rows, then columns, then the old channels."""
    batch, _, *sizes = shape(x)
    coarse = [size // side for size, side in zip(sizes, patch, strict=True)]
    if len(patch) == 1 or patch[0] == 1:
        return reinterpret(edit, x, *coarse)
    height, width = coarse
    rows = edit.reshape(channels_last(edit, x), [batch, height, patch[0] * width, -1])
    pieces = [
        edit.call(aten.slice.Tensor, rows, 2, row * width, (row + 1) * width)
        for row in range(patch[0])
    ]
    return channels_first(edit, edit.call(aten.cat.default, pieces, 3))


def _gathered(weight: torch.Tensor, patch: tuple[int, ...]) -> torch.Tensor:
    """What `gather` does to an image, done to a kernel."""
    for axis, side in reversed([*enumerate(patch, 2)]):
        weight = weight.unflatten(axis, (-1, side)).movedim(axis + 1, 1).flatten(1, 2)
    return weight
