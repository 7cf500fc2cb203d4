"""``arm.expand_layer_norm``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, require
from et_passkit_arm.storage import require_static_float32

aten = torch.ops.aten


@dataclass(frozen=True)
class ExpandLayerNorm(Rewrite[Node]):
    """The backend's own expansion takes the mean, and subtracts it, twice.

        layer_norm(x)  ->  d * rsqrt(mean(d * d) + eps), where d = x - mean(x)

    Attributes:
        squares_by_table: Whether a lookup is faster on the chip than a product.
    """

    squares_by_table: bool = False

    anchors = ("layer_norm",)
    verb = "expanded"

    def match(self, node: Node, program: Program) -> Node | None:
        return node if node.target is aten.layer_norm.default else None

    def check(self, norm: Node, program: Program) -> None:
        require_static_float32(norm)
        require(len(arguments(norm)["normalized_shape"]) == 1, "it normalises several dims")

    def replace(self, norm: Node, edit: Editor) -> None:
        args = arguments(norm)

        def expanded(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            centred = x - x.mean(-1, keepdim=True)
            squares = centred**2 if self.squares_by_table else centred * centred
            y = centred * (squares.mean(-1, keepdim=True) + args["eps"]).rsqrt()
            y = y if weight is None else y * weight
            return y if bias is None else y + bias

        edit.substitute(norm, edit.emit(expanded, args["input"], args["weight"], args["bias"]))
