"""``arm.split_depth_to_space``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine import (
    MOVEMENTS,
    Blocks,
    Editor,
    Movement,
    Producer,
    Program,
    Rewrite,
    is_tensor,
    movements_into,
    shape,
)
from et_passkit_arm.storage import channel_axis, reinterpret, require_static_float32

aten = torch.ops.aten


@dataclass(frozen=True)
class DepthToSpace:
    movement: Movement
    blocks: Blocks
    producer: Producer


class SplitDepthToSpace(Rewrite[DepthToSpace]):
    """One convolution for each row of a block writes its pixels where they belong.

        pixel_shuffle(conv(x, w), r)  ->  cat([conv(x, w[row]) for row in range(r)], width)

    With channels innermost, that concatenation already is the fine image, and Vela does it in
    place. The stock lowering needs 15 transposes.
    """

    anchors = MOVEMENTS
    verb = "split"

    def match(self, node: Node, program: Program) -> DepthToSpace | None:
        if not is_tensor(node) or len(shape(node)) != 4:
            return None
        for movement in movements_into(node):
            if blocks := movement.depth_to_space():
                if movement.is_channels_last_view or channel_axis(movement.source) != 1:
                    return None
                producer = Producer.of(movement.source, movement.nodes, program)
                return DepthToSpace(movement, blocks, producer)
        return None

    def check(self, found: DepthToSpace, program: Program) -> None:
        require_static_float32(found.movement.source)
        found.movement.require_replaceable(program)

    def replace(self, found: DepthToSpace, edit: Editor) -> None:
        blocks, result = found.blocks, found.movement.result
        channels = torch.tensor(blocks.order).argsort().view(-1, blocks.rows, blocks.columns)
        rows = [
            found.producer.reorder(edit, row.flatten().tolist())
            for row in channels.permute(1, 2, 0)
        ]
        joined = edit.call(aten.cat.default, rows, 3) if len(rows) > 1 else rows[0]
        fine = edit.emit(reinterpret, joined, *shape(result)[2:])
        edit.substitute(result, fine, found.producer.nodes)
