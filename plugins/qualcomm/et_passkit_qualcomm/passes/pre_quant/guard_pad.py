"""``qualcomm.guard_pad``"""

from __future__ import annotations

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
    operand,
    require,
    shape,
    value,
)

_HIDING = 1e4  # A fill of this size is meant to lose every comparison, and may as well saturate.

Padding = tuple[Node, list[int], float]


class GuardPad(Rewrite[Padding]):
    """The builder stores the amounts unsigned, and HTP clips the fill to the range of the input.

    pad(x, (-1, 2))           ->  pad(x[..., 1:], (0, 2))
    pad(x, (1, 1), value=-4)  ->  pad(x, (1, 1)) + [-4, 0, ..., 0, -4]
    """

    anchors = ("pad",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Padding | None:
        args = arguments(node)
        if args.get("mode", "constant") != "constant" or len(node.all_input_nodes) > 1:
            return None
        amounts, fill = list(args["pad"]), args["value"] or 0
        is_clipped = 0 < abs(fill) < _HIDING and max(amounts, default=0) > 0
        is_wrong = min(amounts, default=0) < 0 or (is_clipped and value(node).is_floating_point())
        return (node, amounts, fill) if is_wrong else None

    def check(self, padding: Padding, program: Program) -> None:
        node, amounts, _ = padding
        sizes = shape(operand(node))[-len(amounts) // 2 :]
        require(is_static(*sizes), "its sizes are dynamic")

    def replace(self, padding: Padding, edit: Editor) -> None:
        node, amounts, fill = padding
        widths = [max(amount, 0) for amount in amounts]

        def cropped(x: Tensor) -> Tensor:
            dims = reversed(range(x.dim()))
            for dim, before, after in zip(dims, amounts[::2], amounts[1::2], strict=False):
                if min(before, after) < 0:
                    x = torch.ops.aten.slice(x, dim, max(-before, 0), x.shape[dim] + min(after, 0))
            return functional.pad(x, widths, value=fill) if any(widths) else x.clone()

        inner = torch.zeros(shape(operand(node))[-len(amounts) // 2 :], dtype=value(node).dtype)
        frame = functional.pad(inner, amounts, value=fill)

        def framed(x: Tensor) -> Tensor:
            return functional.pad(x, amounts) + frame

        restated = edit.emit(cropped if amounts != widths else framed, operand(node))
        edit.substitute(node, edit.strided_like(restated, node))
