"""``qualcomm.recompose_pixel_unshuffle``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine import (
    Blocks,
    Editor,
    Movement,
    Program,
    Rewrite,
    movements_into,
    require,
    shape,
    value,
)
from et_passkit_qualcomm.passes.folded import require_unfolded


@dataclass(frozen=True)
class SpaceToDepth:
    movement: Movement
    blocks: Blocks


class RecomposePixelUnshuffle(Rewrite[SpaceToDepth]):
    """HTP has no tensors of rank 6, but it has the whole operator.

    view(permute(view(x)))  ->  pixel_unshuffle(x, r)
    """

    anchors = ("view", "flatten")
    verb = "recomposed"

    def match(self, node: Node, program: Program) -> SpaceToDepth | None:
        if len(shape(node)) != 4:
            return None
        for movement in movements_into(node):
            if "pixel_unshuffle" not in movement.operators and (
                blocks := movement.space_to_depth()
            ):
                return SpaceToDepth(movement, blocks)
        return None

    def check(self, found: SpaceToDepth, program: Program) -> None:
        blocks, movement = found.blocks, found.movement
        require(blocks.rows == blocks.columns, f"its blocks are {blocks.rows} by {blocks.columns}")
        require(blocks.in_torch_order, "its channels are not in pixel_unshuffle's order")
        ends = value(movement.source), value(movement.result)
        require(all(end.is_contiguous() for end in ends), "it is not in row-major order")
        require_unfolded(movement.result)
        movement.require_replaceable(program)

    def replace(self, found: SpaceToDepth, edit: Editor) -> None:
        source, factor = found.movement.source, found.blocks.rows
        whole = edit.call(torch.ops.aten.pixel_unshuffle.default, source, factor)
        edit.replace(found.movement.result, whole)
