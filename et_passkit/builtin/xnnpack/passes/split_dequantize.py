"""``xnnpack.split_dequantize``"""

from __future__ import annotations

from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, input_qparams, op_name, shape, users


class SplitDequantize(Rewrite[Node]):
    """XNNPACK transposes a dequantized image for one reader, and gives the result to them all.

    y = dq(codes); slice(y), view(y)  ->  slice(dq(codes)), view(dq(codes))
    """

    anchors = ("dequantize",)
    verb = "split"

    def match(self, node: Node, program: Program) -> Node | None:
        is_image = len(shape(node)) == 4 and input_qparams(node) and not program.is_constant(node)
        return node if is_image and len(set(map(op_name, users(node)))) > 1 else None

    def replace(self, node: Node, edit: Editor) -> None:
        for reader in sorted(users(node))[1:]:
            reader.replace_input_with(node, edit.before(reader).call_like(node))
