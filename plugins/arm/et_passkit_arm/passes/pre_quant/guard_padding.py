"""``arm.guard_crops`` and ``arm.guard_strided_rows``, for a Cortex-M's kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import (
    Convolution,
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
        edit.substitute(node, edit.emit(_padded, args["input"], args["pad"], args.get("value")))


class GuardStridedRows(Rewrite[Convolution]):
    """With Helium, CMSIS-NN fails on a single row that goes on after its last window, and misplaces
    the padding at the end of a strided one.

    conv1d(x_64, w_5, stride=2, padding=2)  ->  conv1d(pad(x_64, (2, 1)), w_5, stride=2)
    """

    anchors = ("convolution",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Convolution | None:
        conv = Convolution.at(node)
        if conv is None or conv.transposed or conv.groups > 1 or conv.padding is None:
            return None
        *rows, length = shape(conv.input)[-len(conv.kernel) :]
        if not is_static(*rows, length) or any(n != 1 for n in (*rows, *conv.kernel[:-1])):
            return None
        is_pointwise = conv.kernel[-1] == 1 and not any(conv.padding)  # It has another kernel.
        is_misread = conv.stride[-1] > 1 and (conv.padding[-1] or _unread(conv))
        return conv if conv.dilation[-1] == 1 and not is_pointwise and is_misread else None

    def replace(self, conv: Convolution, edit: Editor) -> None:
        assert conv.padding is not None
        *others, side = conv.padding
        padded = edit.emit(_padded, conv.input, [side, side - _unread(conv)], None)
        conv.replace(edit, input=padded, padding=(*others, 0))


def _unread(conv: Convolution) -> int:
    """The positions after the last window."""
    assert conv.padding is not None
    return (int(shape(conv.input)[-1]) + 2 * conv.padding[-1] - conv.kernel[-1]) % conv.stride[-1]


def _padded(x: Tensor, sides: Sequence[int], fill: float | None) -> Tensor:
    for back, (before, after) in enumerate(zip(sides[::2], sides[1::2], strict=True), 1):
        if before < 0 or after < 0:
            kept = max(-before, 0), x.shape[-back] + min(after, 0)
            x = torch.ops.aten.slice(x, x.dim() - back, *kept)
    added = [max(side, 0) for side in sides]
    return functional.pad(x, added, value=fill) if any(added) else x.clone()
