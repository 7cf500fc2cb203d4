"""``xnnpack.guard_movements``"""

from __future__ import annotations

from torch.fx import Node

from et_passkit.engine import (
    MOVEMENTS,
    Editor,
    Program,
    Rewrite,
    arguments,
    input_qparams,
    is_tensor,
    op_name,
    operand,
    output_qparams,
    users,
)


class GuardMovements(Rewrite[Node]):
    """XNNPACK moves codes without rescaling them, and does not load a move between two scales.

    q(unsqueeze(dq(x, a)), b)  ->  q(dq(q(unsqueeze(dq(x, a)), a), a), b)

    It also keeps a padding with zeros in codes, and then fails to give floats out of it.
    """

    anchors = (*sorted(MOVEMENTS - {"cat", "stack", "getitem"}), "pad")
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Node | None:
        if not is_tensor(node) or program.is_constant(node) or arguments(node).get("value"):
            return None
        given, made = input_qparams(operand(node)), output_qparams(node)
        if given and made:
            is_faulty = (given.scale, given.zero_point) != (made.scale, made.zero_point)
        else:
            is_faulty = op_name(node) == "pad" and not all(map(_is_quantized_conv, users(node)))
        return node if given and is_faulty else None

    def replace(self, node: Node, edit: Editor) -> None:
        edit.replace(node, edit.requantize(edit.call_like(node), input_qparams(operand(node))))


def _is_quantized_conv(node: Node) -> bool:
    return op_name(node) == "convolution" and op_name(operand(node, 1)) == "dequantize"
