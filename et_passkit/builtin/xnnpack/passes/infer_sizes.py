"""``xnnpack.infer_sizes``"""

from __future__ import annotations

from torch.fx import Node

from et_passkit.builtin.xnnpack.passes.floats import is_plain_float
from et_passkit.builtin.xnnpack.passes.runs import view_sizes
from et_passkit.engine import Editor, Program, Rewrite, arguments, op_name, operand, value


class InferSizes(Rewrite[tuple[Node, list[int]]]):
    """XNNPACK takes a view whose one dynamic size is left for it to infer, and no squeeze.

    view(x, [1, n, 9, 64]), unsqueeze(x, 1)  ->  view(x, [1, -1, 9, 64]), view(x, [1, 1, -1, 64])
    """

    anchors = ("view", "squeeze", "unsqueeze")
    verb = "respelled"

    def match(self, node: Node, program: Program) -> tuple[Node, list[int]] | None:
        given = arguments(node).get("size", ())
        if op_name(node) == "view" and not any(isinstance(size, Node) for size in given):
            return None
        sizes = view_sizes(node)
        is_inferable = sizes.count(-1) < 2 and 0 not in sizes and bool(sizes)
        is_wanted = is_inferable and is_plain_float(node) and value(node).is_contiguous()
        return (node, sizes) if is_wanted and not program.is_constant(node) else None

    def replace(self, found: tuple[Node, list[int]], edit: Editor) -> None:
        node, sizes = found
        edit.replace(node, edit.reshape(operand(node), sizes))
