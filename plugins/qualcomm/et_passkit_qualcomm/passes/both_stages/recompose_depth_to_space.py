"""``qualcomm.recompose_depth_to_space``"""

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
    require,
    users,
    value,
)
from et_passkit_qualcomm.passes import channels
from et_passkit_qualcomm.passes.folded import require_unfolded


@dataclass(frozen=True)
class DepthToSpace:
    movement: Movement
    blocks: Blocks
    writer: Convolution | None


class RecomposeDepthToSpace(Rewrite[DepthToSpace]):
    """Every depth-to-space is ``pixel_shuffle`` of the channels in some order.

    depth_to_space(conv(x, w, b))  ->  pixel_shuffle(conv(x, w[order], b[order]), r)
    depth_to_space(x)              ->  pixel_shuffle(x[:, order], r)
    """

    anchors = channels.LAST_STEPS
    verb = "recomposed"

    def match(self, node: Node, program: Program) -> DepthToSpace | None:
        for movement in channels.spelled_out(node):
            if blocks := movement.depth_to_space():
                private = set(users(movement.source)) <= set(movement.nodes)
                folds = private and not blocks.in_torch_order and not program.is_edge
                conv = channels.absorbing(movement.source, program) if folds else None
                return DepthToSpace(movement, blocks, conv)
        return None

    def check(self, found: DepthToSpace, program: Program) -> None:
        blocks, movement = found.blocks, found.movement
        require(blocks.rows == blocks.columns, f"its blocks are {blocks.rows} by {blocks.columns}")
        require_unfolded(movement.result)
        movement.require_replaceable(program)
        if program.is_edge:
            ends = value(movement.source), value(movement.result)
            require(all(end.is_contiguous() for end in ends), "it is not in row-major order")
        if found.writer is None:
            channels.require_reorderable(
                inverse_permutation(blocks.order), movement.result, program
            )

    def replace(self, found: DepthToSpace, edit: Editor) -> None:
        result, order = found.movement.result, inverse_permutation(found.blocks.order)
        if conv := found.writer:
            weight = channels.reordered(conv.weight, 0, order, edit.program)
            bias = conv.bias and channels.reordered(conv.bias, 0, order, edit.program)
            coarse = conv.rebuild(edit.before(conv.node), weight=weight, bias=bias)
        else:
            coarse = channels.reorder(edit, found.movement.source, order)
        fine = edit.call(torch.ops.aten.pixel_shuffle.default, coarse, found.blocks.rows)
        edit.substitute(result, fine)
