"""``qualcomm.guard_tanh``"""

from __future__ import annotations

from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, op_name, operand, require

_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm")


class GuardTanh(Rewrite[Node]):
    """In 16 bits, HTP gets a tanh wrong that directly follows a matrix product.

    tanh(linear(x))  ->  -tanh(-linear(x))
    """

    anchors = ("tanh",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Node | None:
        source = operand(node)
        while op_name(source) in ("dropout", "clone", "alias"):
            source = operand(source)
        return node if op_name(source) in _PRODUCTS else None

    def check(self, tanh: Node, program: Program) -> None:
        is_shared = len(operand(tanh).users) > 1 or op_name(operand(tanh)) not in _PRODUCTS
        require(not (is_shared and program.is_written(operand(tanh))), "it works in place")

    def replace(self, tanh: Node, edit: Editor) -> None:
        edit.substitute(tanh, edit.emit(lambda x: (x * -1.0).tanh() * -1.0, operand(tanh)), [tanh])
