"""``arm.guard_crops``"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    is_static,
    require,
    shape,
)


class GuardCrops(Rewrite[Node]):
    """The kernel for a pad takes a negative amount, and then writes outside its result.

    pad(x, (-1, 2))  ->  pad(x[..., 1:], (0, 2))
    """

    anchors = ("pad",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Node | None:
        args = arguments(node)
        is_constant = args.get("mode", "constant") == "constant" and len(node.all_input_nodes) == 1
        return node if is_constant and min(args["pad"], default=0) < 0 else None

    def check(self, node: Node, program: Program) -> None:
        sizes, sides = shape(arguments(node)["input"]), arguments(node)["pad"]
        require(is_static(*sizes), "its sizes are dynamic")
        crops = (min(a, 0) + min(b, 0) for a, b in zip(sides[::2], sides[1::2], strict=True))
        require(
            all(n + crop > 0 for n, crop in zip(sizes[::-1], crops, strict=False)), "it is all cut"
        )

    def replace(self, node: Node, edit: Editor) -> None:
        args = arguments(node)
        edit.substitute(
            node, edit.emit(cut_and_padded, args["input"], args["pad"], args.get("value"))
        )


def cut_and_padded(x: Tensor, sides: Sequence[int], fill: float | None) -> Tensor:
    for back, (before, after) in enumerate(zip(sides[::2], sides[1::2], strict=True), 1):
        if before < 0 or after < 0:
            kept = max(-before, 0), x.shape[-back] + min(after, 0)
            x = torch.ops.aten.slice(x, x.dim() - back, *kept)
    added = [max(side, 0) for side in sides]
    return functional.pad(x, added, value=fill) if any(added) else x.clone()
