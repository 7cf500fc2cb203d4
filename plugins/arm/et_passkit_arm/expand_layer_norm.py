"""``arm.expand_layer_norm``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, require
from et_passkit_arm.storage import require_plain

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
        require_plain(norm)
        require(len(arguments(norm)["normalized_shape"]) == 1, "it normalises several dims")

    def replace(self, norm: Node, edit: Editor) -> None:
        args = arguments(norm)
        x = args["input"]
        centred = edit.call(aten.sub.Tensor, x, edit.call(aten.mean.dim, x, [-1], True))
        if self.squares_by_table:
            squares = edit.call(aten.pow.Tensor_Scalar, centred, 2)
        else:
            squares = edit.call(aten.mul.Tensor, centred, centred)
        variance = edit.call(aten.mean.dim, squares, [-1], True)
        gain = edit.call(aten.rsqrt.default, edit.call(aten.add.Tensor, variance, args["eps"]))
        result = edit.call(aten.mul.Tensor, centred, gain)
        if args["weight"] is not None:
            result = edit.call(aten.mul.Tensor, result, args["weight"])
        if args["bias"] is not None:
            result = edit.call(aten.add.Tensor, result, args["bias"])
        edit.replace(norm, edit.strided_like(result, norm))
