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
from et_passkit_arm.planning.limits import MAX_STRIDE
from et_passkit_arm.storage import (
    channels_first,
    channels_last,
    reinterpret,
    require_static_float32,
)

aten = torch.ops.aten


@dataclass(frozen=True)
class CoarseSpaceToDepth:
    """A convolution that reads a space-to-depth which was too coarse to fold into it."""

    conv: Convolution
    movement: Movement
    blocks: Blocks


class GatherPatches(Rewrite[Convolution | CoarseSpaceToDepth]):
    """Above a stride of 3, Vela runs a convolution once for each output pixel.

        conv(x, w, stride=p)  ->  conv(gather(x, p), w as 1x1)

    With channels innermost, each row of a patch is contiguous, so the gather is one concatenation
    of ``p`` slices. A space-to-depth of such a size is given the same form.
    """

    anchors = ("convolution",)
    verb = "gathered"

    def match(self, node: Node, program: Program) -> Convolution | CoarseSpaceToDepth | None:
        conv = Convolution.at(node)
        if conv is None or conv.transposed or len(conv.kernel) > 2:
            return None
        if max(conv.stride) > MAX_STRIDE:
            return conv
        for movement in movements_into(conv.input):
            if blocks := movement.space_to_depth():
                done = blocks.rows == 1 or movement.operators[-2:] == ["cat", "permute"]
                return None if done else CoarseSpaceToDepth(conv, movement, blocks)
        return None

    def check(self, found: Convolution | CoarseSpaceToDepth, program: Program) -> None:
        conv = found.conv if isinstance(found, CoarseSpaceToDepth) else found
        require_static_float32(conv.input)
        require(conv.groups == 1, "it is grouped")
        float_weight(conv.weight, program)
        if isinstance(found, CoarseSpaceToDepth):
            require(len(users(conv.input)) == 1, "the gathered tensor is also used elsewhere")
            found.movement.require_replaceable(program, at=conv.node)
        else:
            require(max(conv.dilation) == 1, "it is dilated")
            require(math.prod(shape(conv.node)[2:]) > 1, "it has one output pixel")

    def replace(self, found: Convolution | CoarseSpaceToDepth, edit: Editor) -> None:
        if isinstance(found, CoarseSpaceToDepth):
            self._respell(found, edit)
        else:
            self._unstride(found, edit)

    @staticmethod
    def _respell(found: CoarseSpaceToDepth, edit: Editor) -> None:
        rows, columns = found.blocks.rows, found.blocks.columns
        weight = float_weight(found.conv.weight, edit.program)
        weight = weight[:, torch.tensor(found.blocks.order).argsort()]
        weight = weight.unflatten(1, (-1, rows * columns)).transpose(1, 2).flatten(1, 2)
        gathered = edit.emit(_gather, found.movement.source, (rows, columns))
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
            input=edit.emit(_gather, x, patch),
            weight=_gather_kernel(weight, patch),
            stride=tuple(stride // side for stride, side in zip(conv.stride, patch, strict=True)),
            padding=tuple(padding),
        )


def _gather(x: torch.Tensor, patch: tuple[int, ...]) -> torch.Tensor:
    """Each patch as one pixel, whose channels count rows, then columns, then the old channels."""
    coarse = [size // side for size, side in zip(x.shape[2:], patch, strict=True)]
    if len(patch) == 1 or patch[0] == 1:
        return reinterpret(x, *coarse)
    height, width = coarse
    rows = channels_last(x).reshape(len(x), height, patch[0] * width, -1)
    pieces = [rows[:, :, row * width : (row + 1) * width] for row in range(patch[0])]
    return channels_first(torch.cat(pieces, 3))


def _gather_kernel(weight: torch.Tensor, patch: tuple[int, ...]) -> torch.Tensor:
    """What `_gather` does to an image, done to a kernel."""
    for axis, side in reversed([*enumerate(patch, 2)]):
        weight = weight.unflatten(axis, (-1, side)).movedim(axis + 1, 1).flatten(1, 2)
    return weight
