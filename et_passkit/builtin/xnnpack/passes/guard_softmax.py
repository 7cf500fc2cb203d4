"""``xnnpack.guard_softmax``"""

from __future__ import annotations

from torch import Tensor
from torch.fx import Node

from et_passkit.builtin.xnnpack.passes.storage import may_be_channels_last
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    operand,
    require,
    shape,
)
from et_passkit.engine.aliasing import written


class GuardSoftmax(Rewrite[Node]):
    """XNNPACK's softmax goes along the innermost stored axis, which in an image is the channels.

    softmax(image, -1)  ->  softmax(image.flatten(0, 2), -1).view_as(image)
    """

    anchors = ("softmax",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Node | None:
        is_along_width = len(shape(node)) == 4 and arguments(node)["dim"] in (3, -1)
        return node if is_along_width and may_be_channels_last(operand(node)) else None

    def check(self, node: Node, program: Program) -> None:
        require(not written(node), "it works in place")

    def replace(self, node: Node, edit: Editor) -> None:
        rows = edit.emit(Tensor.flatten, operand(node), 0, 2)
        result = edit.call_like(node, input=rows, dim=-1)
        edit.substitute(node, edit.emit(lambda y, x: y.reshape(x.shape), result, operand(node)))
