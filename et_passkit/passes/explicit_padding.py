"""``core.explicit_padding``"""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import Convolution, Editor, Program, arguments
from et_passkit.passes.legalising import Legalising


@dataclass(frozen=True)
class ExplicitPadding(Legalising[Convolution]):
    """A convolution keeps the padding that the chip takes, in numbers. A ``pad`` does the rest.

        conv2d(x, w_4x4, padding="same")  ->  conv2d(pad(x, (1, 2, 1, 2)), w_4x4)

    Attributes:
        max_stride: A longer stride is a ``long_stride``.

    Traits:
        1d, 2d, 3d: It has so many spatial axes.
        padded: It has any padding.
        named: The padding is given as a word.
        asymmetric: The padding differs between two sides.
        long_stride: A stride is above ``max_stride``.
    """

    max_stride: int | None = None

    anchors = ("convolution",)

    def match(self, node: Node, program: Program) -> Convolution | None:
        conv = Convolution.at(node)
        if conv is None or conv.transposed:
            return None
        has = {
            "named": isinstance(arguments(node)["padding"], str),
            "asymmetric": conv.padding is None,
            "padded": conv.padding is None or any(conv.padding),
            "long_stride": self._has_long_stride(conv),
            f"{len(conv.kernel)}d": True,
        }
        has_work = has["named"] or (has["padded"] and has["long_stride"])
        return conv if has_work and self.is_wanted(has) else None

    def replace(self, conv: Convolution, edit: Editor) -> None:
        if conv.padding is not None and not self._has_long_stride(conv):
            conv.replace(edit, padding=conv.padding)
            return
        totals = [d * (k - 1) for d, k in zip(conv.dilation, conv.kernel, strict=True)]
        totals = totals if conv.padding is None else [2 * side for side in conv.padding]
        sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
        padded = edit.emit(functional.pad, conv.input, sides)
        conv.replace(edit, input=padded, padding=(0,) * len(totals))

    def _has_long_stride(self, conv: Convolution) -> bool:
        return self.max_stride is not None and max(conv.stride) > self.max_stride
