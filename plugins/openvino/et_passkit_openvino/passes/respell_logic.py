"""``openvino.respell_logic``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, op_name, operand

_ON_BITS = {
    "logical_and": torch.bitwise_and,
    "logical_or": torch.bitwise_or,
    "logical_xor": torch.bitwise_xor,
}


class RespellLogic(Rewrite[Node]):
    """Masks are joined with these, which OpenVINO does not convert.

    logical_and(a, b)  ->  a.bool() & b.bool()
    """

    anchors = tuple(_ON_BITS)
    verb = "respelled"

    def match(self, node: Node, program: Program) -> Node:
        return node

    def replace(self, node: Node, edit: Editor) -> None:
        join = _ON_BITS[op_name(node)]
        result = edit.emit(lambda a, b: join(a.bool(), b.bool()), operand(node), operand(node, 1))
        edit.substitute(node, result)
