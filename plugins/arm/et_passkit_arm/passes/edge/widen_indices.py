"""``arm.widen_indices``"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, value


class WidenIndices(Rewrite[Node]):
    """The quantizer narrows every index to int32, which the CPU's kernel refuses.

    scatter_add(x, int32 index, v)  ->  scatter_add(x, index.long(), v)
    """

    anchors = ("scatter_add",)
    verb = "widened"

    def match(self, node: Node, program: Program) -> Node | None:
        return node if value(arguments(node)["index"]).dtype == torch.int32 else None

    def replace(self, node: Node, edit: Editor) -> None:
        index = edit.emit(Tensor.long, arguments(node)["index"])
        edit.substitute(node, edit.call_like(node, index=index))
