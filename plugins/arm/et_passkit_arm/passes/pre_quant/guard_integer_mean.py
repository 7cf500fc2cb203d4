"""``arm.guard_integer_mean``"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, operand, value


class GuardIntegerMean(Rewrite[Node]):
    """Quantized for VGF, such a mean is cast to an integer, which is then taken for its code.

    mean(integers, dtype=float32)  ->  mean(integers.float())
    """

    anchors = ("mean",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Node | None:
        is_of_integers = not value(operand(node)).is_floating_point()
        return node if is_of_integers and value(node).dtype == torch.float32 else None

    def replace(self, node: Node, edit: Editor) -> None:
        edit.substitute(node, edit.call_like(node, input=edit.emit(Tensor.float, operand(node))))
