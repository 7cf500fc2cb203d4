"""``samsung.clamp_to_relu``"""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import Editor, Program, Rewrite, arguments, op_name, operand, require, users
from et_passkit_samsung.activations import CLAMPS, fused_kind


class ClampToRelu(Rewrite[Node]):
    """The quantizer puts q/dq between a convolution and a clamp, after which they cannot fuse.

    clamp(conv(x), min=0)  ->  relu(conv(x))
    clamp(conv(x), 0, 6)   ->  hardtanh(conv(x), 0, 6)
    """

    anchors = (*CLAMPS, "hardtanh")

    def match(self, node: Node, program: Program) -> Node | None:
        kind = fused_kind(node)
        spelled_so = (op_name(node), kind) == ("hardtanh", "RELU6")
        behind_conv = op_name(arguments(node)["input"]) == "convolution"
        return node if kind and behind_conv and not spelled_so else None

    def check(self, clamp: Node, program: Program) -> None:
        count = len(users(operand(clamp)))
        require(count == 1, f"the convolution's output has {count} users")

    def replace(self, clamp: Node, edit: Editor) -> None:
        def spelled(x: torch.Tensor) -> torch.Tensor:
            return x.relu() if fused_kind(clamp) == "RELU" else functional.hardtanh(x, 0, 6)

        edit.replace(clamp, edit.emit(spelled, operand(clamp)))
