"""``arm.sum_keepdim``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    output_qparams,
    reduced_axes,
    require,
    shape,
)

aten = torch.ops.aten


@dataclass(frozen=True)
class Sum:
    node: Node
    input: Node
    dims: list[int]
    dtype: torch.dtype | None


class SumKeepdim(Rewrite[Sum]):
    """TOSA's reduction keeps the rank.

    sum(x, dims)  ->  squeeze(sum(x, dims, keepdim=True), dims)
    """

    anchors = ("sum",)

    def match(self, node: Node, program: Program) -> Sum | None:
        args = arguments(node)
        if args.get("keepdim"):
            return None
        require(shape(args["input"]), "a scalar has no dim to keep")
        return Sum(node, args["input"], reduced_axes(node), args["dtype"])

    def replace(self, total: Sum, edit: Editor) -> None:
        cast = {} if total.dtype is None else {"dtype": total.dtype}
        kept = edit.call(aten.sum.dim_IntList, total.input, total.dims, True, **cast)
        kept = edit.requantize(kept, output_qparams(total.node))
        edit.replace(total.node, edit.call(aten.squeeze.dims, kept, total.dims))
