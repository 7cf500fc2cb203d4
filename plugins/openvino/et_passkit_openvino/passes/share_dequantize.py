"""``openvino.share_dequantize``"""

from __future__ import annotations

from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, op_name, operand, users


class ShareDequantize(Rewrite[tuple[Node, Node]]):
    """OpenVINO cannot pass codes between delegates. With one reader, a quantize stays beside it.

    f(dequantize(q)), g(dequantize(q))  ->  y = dequantize(q); f(y), g(y)
    """

    anchors = ("dequantize",)
    verb = "shared"

    def match(self, node: Node, program: Program) -> tuple[Node, Node] | None:
        if op_name(operand(node)) != "quantize" or node in program.outputs():
            return None
        call = node.target, node.args, node.kwargs
        first = min(u for u in users(operand(node)) if (u.target, u.args, u.kwargs) == call)
        return None if first is node else (node, first)

    def replace(self, twins: tuple[Node, Node], edit: Editor) -> None:
        edit.replace(*twins)
