"""``core.fold_padding``"""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node
from torch.nn.functional import pad

from et_passkit.engine import (
    Convolution,
    Editor,
    Program,
    Rewrite,
    arguments,
    float_weight,
    op_name,
    require,
    shape,
)


@dataclass(frozen=True)
class Padded:
    pad: Node
    conv: Convolution
    may_grow: bool

    @property
    def source(self) -> Node:
        return arguments(self.pad)["input"]

    @property
    def sides(self) -> list[tuple[int, int]]:
        """The amounts before and after each axis of the source."""
        amounts = list(arguments(self.pad)["pad"])
        amounts += [0] * (2 * len(shape(self.source)) - len(amounts))
        return list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]

    @property
    def growth(self) -> tuple[int, ...]:
        """The taps of zero to put before the kernel, each worth one more pixel of padding."""
        return tuple(
            int(self.may_grow and after == before + 1 and dilation == 1)
            for (before, after), dilation in zip(self.sides[2:], self.conv.dilation, strict=True)
        )

    @property
    def padding(self) -> tuple[int, ...]:
        """The convolution's padding that puts its first window where it is now."""
        assert self.conv.padding is not None
        before = (amount for amount, _ in self.sides[2:])
        return tuple(map(sum, zip(self.conv.padding, before, self.growth, strict=True)))

    def keeps_last_window(self, axis: int) -> bool:
        """Whether the axis has as many windows if it is padded after as it is before."""
        (before, after), size = self.sides[2 + axis], shape(self.source)[2 + axis]
        if before + self.growth[axis] == after:
            return True
        if not isinstance(size, int):
            return False
        reach = self.conv.dilation[axis] * (self.conv.kernel[axis] - 1) + 1
        windows = (size + 2 * self.padding[axis] - reach) // self.conv.stride[axis] + 1
        return windows == shape(self.conv.node)[2 + axis]


@dataclass(frozen=True)
class FoldPadding(Rewrite[Padded]):
    """A convolution pads with zeros for free, where a pad operator copies the whole tensor.

        conv(pad(x, p), w, padding=q)  ->  conv(x, w, padding=p + q)

    Attributes:
        max_stride: The largest stride at which the target can pad.
        grow_depthwise: Where TensorFlow's "same" pads one more after than before, give a
            depthwise kernel one more tap, which makes the two sides equal.
    """

    max_stride: int | None = None
    grow_depthwise: bool = False

    anchors = ("convolution",)
    verb = "given its padding"

    def match(self, node: Node, program: Program) -> Padded | None:
        conv = Convolution.at(node)
        if conv is None or conv.transposed or op_name(conv.input) != "pad":
            return None
        return Padded(conv.input, conv, self.grow_depthwise and conv.is_depthwise)

    def check(self, found: Padded, program: Program) -> None:
        conv, args = found.conv, arguments(found.pad)
        require(args.get("mode", "constant") == "constant" and not args["value"], "it is not zeros")
        require(all(isinstance(amount, int) for amount in args["pad"]), "the amount is dynamic")
        require(min(args["pad"], default=0) >= 0, "the pad crops")
        require(found.sides[:2] == [(0, 0), (0, 0)], "the pad adds channels or samples")
        require(conv.padding is not None, "its own padding differs between the two sides")
        require(
            all(map(found.keeps_last_window, range(len(conv.kernel)))),
            "the pad differs between the two sides",
        )
        require(
            self.max_stride is None or max(conv.stride) <= self.max_stride,
            f"the target cannot pad at a stride above {self.max_stride}",
        )
        require(
            not program.is_written(found.pad) and not program.is_written(found.source, found.pad),
            "its input is changed in place",
        )
        if any(found.growth):
            float_weight(conv.weight, program)

    def replace(self, found: Padded, edit: Editor) -> None:
        changes = {}
        if any(found.growth):
            margins = [amount for taps in reversed(found.growth) for amount in (taps, 0)]
            changes["weight"] = pad(float_weight(found.conv.weight, edit.program), margins)
        found.conv.replace(edit, input=found.source, padding=found.padding, **changes)
