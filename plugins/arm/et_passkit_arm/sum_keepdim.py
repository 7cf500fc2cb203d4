"""``arm.sum_keepdim``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, output_grid, require, shape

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
        rank = len(shape(args["input"]))
        require(rank > 0, "a scalar has no dim to keep")
        # To sum, no dims means all of them; to squeeze it means none.
        dims = sorted(dim % rank for dim in args.get("dim") or range(rank))
        return Sum(node, args["input"], dims, args["dtype"])

    def replace(self, total: Sum, edit: Editor) -> None:
        cast = {} if total.dtype is None else {"dtype": total.dtype}
        kept = edit.call(aten.sum.dim_IntList, total.input, total.dims, True, **cast)
        kept = edit.requantize(kept, output_grid(total.node))
        edit.replace(total.node, edit.call(aten.squeeze.dims, kept, total.dims))
