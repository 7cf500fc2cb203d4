"""``arm.flatten_pixels``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Movement, Program, Rewrite, movements_into, op_name, shape
from et_passkit_arm.storage import channels_last, require_static_float32


class FlattenPixels(Rewrite[Movement]):
    """The backend cancels two transposes for certain only if nothing stands between them.

        conv(x).flatten(2).transpose(1, 2)  ->  conv(x).permute(0, 2, 3, 1).flatten(1, 2)

    Otherwise it may push them into the first block, and transpose its position embedding at run
    time.
    """

    anchors = ("transpose", "permute")
    verb = "flattened"

    def match(self, node: Node, program: Program) -> Movement | None:
        if len(shape(node)) != 3:
            return None
        for movement in movements_into(node):
            if op_name(movement.source) == "convolution" and len(shape(movement.source)) == 4:
                require_static_float32(movement.source)
                ((image, tokens),) = movement.index_maps()
                same = torch.equal(image.flatten(2).transpose(1, 2), tokens)
                return movement if same else None
        return None

    def check(self, movement: Movement, program: Program) -> None:
        movement.require_replaceable(program)

    def replace(self, movement: Movement, edit: Editor) -> None:
        tokens = edit.emit(
            lambda x: channels_last(x).reshape(shape(movement.result)), movement.source
        )
        edit.replace(movement.result, tokens)
