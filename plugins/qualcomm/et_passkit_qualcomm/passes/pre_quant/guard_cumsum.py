"""``qualcomm.guard_cumsum``"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    is_static,
    operand,
    require,
    shape,
    value,
)

_LONGEST = 1024  # The matrix holds the square of this.


class GuardCumsum(Rewrite[Node]):
    """HTP's running sum of quantized values is wrong along any axis but the innermost in memory.

    cumsum(x, -1)  ->  linear(x, a triangle of ones)
    """

    anchors = ("cumsum",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Node | None:
        is_float = value(node).dtype == value(operand(node)).dtype == torch.float32
        return node if is_float and shape(node) else None

    def check(self, node: Node, program: Program) -> None:
        length = shape(node)[arguments(node)["dim"]]
        require(is_static(length), "its length is dynamic")
        require(length <= _LONGEST, f"it adds more than {_LONGEST} values")

    def replace(self, node: Node, edit: Editor) -> None:
        dim = arguments(node)["dim"]
        triangle = torch.ones(shape(node)[dim], shape(node)[dim]).tril()

        def summed(x: Tensor) -> Tensor:
            if dim in (-1, x.dim() - 1):
                return functional.linear(x, triangle)
            return functional.linear(x.transpose(dim, -1), triangle).transpose(dim, -1)

        edit.substitute(node, edit.strided_like(edit.emit(summed, operand(node)), node))
