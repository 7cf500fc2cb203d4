"""``arm.guard_accumulation``"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    is_only_for,
    is_static,
    require,
    shape,
    value,
)


class GuardAccumulation(Rewrite[Node]):
    """The backend reads, adds and writes back, and so counts a repeated index once.

    index_put(x, indices, v, accumulate=True)  ->  scatter_add(x, positions[indices], v)
    """

    anchors = ("index_put",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Node | None:
        args = arguments(node)
        may_repeat = any(value(one).dtype != torch.bool for one in args["indices"] if one)
        return node if args["accumulate"] and may_repeat else None

    def check(self, node: Node, program: Program) -> None:
        indices = filter(None, arguments(node)["indices"])
        require(all(value(one).dtype != torch.bool for one in indices), "it has a mask too")
        require(is_static(*shape(node)), "its sizes are dynamic")

    def replace(self, node: Node, edit: Editor) -> None:
        args = arguments(node)
        is_seen = not is_only_for(args["input"], node)
        positions = edit.constant(torch.arange(value(node).numel()).view(shape(node)), "positions")
        places = edit.call(torch.ops.aten.index.Tensor, positions, args["indices"])
        total = edit.emit(_added, args["input"], places, args["values"])
        if node.target is torch.ops.aten.index_put_.default and is_seen:
            total = edit.call(torch.ops.aten.copy_.default, args["input"], total)
        edit.substitute(node, total)


def _added(x: Tensor, places: Tensor, values: Tensor) -> Tensor:
    spread = values.expand(places.shape).reshape(-1)
    return x.reshape(-1).scatter_add(0, places.reshape(-1), spread).reshape(x.shape)
