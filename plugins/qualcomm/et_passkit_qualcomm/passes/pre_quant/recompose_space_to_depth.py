"""``qualcomm.recompose_space_to_depth``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine import (
    Blocks,
    Convolution,
    Editor,
    Movement,
    Program,
    Rewrite,
    inverse_permutation,
    only_user,
    require,
)
from et_passkit_qualcomm.passes import channels


@dataclass(frozen=True)
class SpaceToDepth:
    movement: Movement
    blocks: Blocks
    reader: Convolution | None


class RecomposeSpaceToDepth(Rewrite[SpaceToDepth]):
    """Every space-to-depth is ``pixel_unshuffle`` with its channels in some order.

        conv(space_to_depth(x), w)  ->  conv(pixel_unshuffle(x, r), w[:, inverse(order)])
        space_to_depth(x)           ->  pixel_unshuffle(x, r)[:, order]

    Left alone, the backend takes any view, permute, view of this shape for ``pixel_unshuffle``.
    """

    anchors = channels.LAST_STEPS
    verb = "recomposed"

    def match(self, node: Node, program: Program) -> SpaceToDepth | None:
        for movement in channels.spelled_out(node):
            if blocks := movement.space_to_depth():
                conv = channels.absorbing(only_user(node), program)
                folds = conv and conv.input is node and not blocks.in_torch_order
                return SpaceToDepth(movement, blocks, conv if folds else None)
        return None

    def check(self, found: SpaceToDepth, program: Program) -> None:
        blocks, movement = found.blocks, found.movement
        require(blocks.rows == blocks.columns, f"its blocks are {blocks.rows} by {blocks.columns}")
        movement.require_replaceable(program)
        if found.reader is None:
            channels.require_reorderable(blocks.order, movement.result, program)

    def replace(self, found: SpaceToDepth, edit: Editor) -> None:
        source, result, order = found.movement.source, found.movement.result, found.blocks.order
        coarse = edit.call(torch.ops.aten.pixel_unshuffle.default, source, found.blocks.rows)
        if conv := found.reader:
            weight = channels.reordered(conv.weight, 1, inverse_permutation(order), edit.program)
            coarse = edit.strided_like(coarse, result)
            edit.replace(
                conv.node, conv.rebuild(edit.before(conv.node), input=coarse, weight=weight)
            )
        else:
            edit.substitute(result, channels.reorder(edit, coarse, order))
