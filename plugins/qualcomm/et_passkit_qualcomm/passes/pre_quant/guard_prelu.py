"""``qualcomm.guard_prelu``"""

from __future__ import annotations

from torch import Tensor
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    op_name,
    operand,
    shape,
    value,
)


class GuardPrelu(Rewrite[Node]):
    """HTP spreads the slopes along the innermost axis, even if the channels are stored elsewhere.

        prelu(x, w)  ->  prelu(x as a matrix with a column for each channel, w), shaped as x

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

    def replace(self, node: Node, edit: Editor) -> None:
        edit.substitute(node, edit.emit(_on_columns, *arguments(node).values()))


def _on_columns(x: Tensor, slopes: Tensor) -> Tensor:
    last = x.permute(0, *range(2, x.dim()), 1)
    result = last.reshape(-1, x.shape[1]).prelu(slopes).reshape(last.shape)
    return result.permute(0, x.dim() - 1, *range(1, x.dim() - 1))
