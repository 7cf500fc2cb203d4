"""``qualcomm.guard_prelu``"""

from __future__ import annotations

from torch import Tensor
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    float_weight,
    op_name,
    operand,
    shape,
    value,
)


class GuardPrelu(Rewrite[Node]):
    """HTP spreads the slopes along the innermost axis, even if the channels are stored elsewhere.

        prelu(x, w)  ->  relu(x) + relu(-x) * -w

    Channels are innermost in a matrix, and behind a 2-D or 3-D convolution.
    """

    anchors = ("prelu",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Node | None:
        rank, source = len(shape(node)), operand(node)
        if op_name(source) == "batch_norm":
            source = operand(source)
        has_channels_last = rank < 3 or (rank > 3 and op_name(source) == "convolution")
        return None if has_channels_last or value(operand(node, 1)).numel() == 1 else node

    def check(self, node: Node, program: Program) -> None:
        float_weight(arguments(node)["weight"], program)

    def replace(self, node: Node, edit: Editor) -> None:
        x, weight = arguments(node).values()
        slopes = -float_weight(weight, edit.program).view(-1, *[1] * (len(shape(x)) - 2))
        edit.substitute(node, edit.emit(_prelu, x, edit.constant(slopes, "slopes", [weight])))


def _prelu(x: Tensor, negated_slopes: Tensor) -> Tensor:
    return x.relu() + (x * -1.0).relu() * negated_slopes
