"""``arm.guard_strided_rows``"""

from __future__ import annotations

from torch.fx import Node

from et_passkit.engine import (
    Convolution,
    Editor,
    Program,
    Rewrite,
    is_static,
    shape,
)
from et_passkit_arm.passes.pre_quant.guard_crops import cut_and_padded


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
        padded = edit.emit(cut_and_padded, conv.input, [side, side - _unread(conv)], None)
        conv.replace(edit, input=padded, padding=(*others, 0))


def _unread(conv: Convolution) -> int:
    """The positions after the last window."""
    assert conv.padding is not None
    return (int(shape(conv.input)[-1]) + 2 * conv.padding[-1] - conv.kernel[-1]) % conv.stride[-1]
