"""``core.fold_padding``"""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node

from et_passkit.engine import (
    Convolution,
    Editor,
    Program,
    Rewrite,
    arguments,
    op_name,
    require,
    shape,
)


@dataclass(frozen=True)
class Padded:
    pad: Node
    conv: Convolution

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
    def padding(self) -> tuple[int, ...]:
        """The convolution's padding that puts its first window where it is now."""
        assert self.conv.padding is not None
        return tuple(p + s[0] for p, s in zip(self.conv.padding, self.sides[2:], strict=True))

    def keeps_last_window(self, axis: int) -> bool:
        """Whether the axis has as many windows if it is padded after as it is before."""
        (before, after), size = self.sides[2 + axis], shape(self.source)[2 + axis]
        if before == after or not isinstance(size, int):
            return before == after
        reach = self.conv.dilation[axis] * (self.conv.kernel[axis] - 1) + 1
        windows = (size + 2 * self.padding[axis] - reach) // self.conv.stride[axis] + 1
        return windows == shape(self.conv.node)[2 + axis]


@dataclass(frozen=True)
class FoldPadding(Rewrite[Padded]):
    """A convolution pads with zeros for free, where a pad operator copies the whole tensor.

        conv(pad(x, p), w, padding=q)  ->  conv(x, w, padding=p + q)

    Attributes:
        max_stride: The largest stride at which the target can pad.
    """

    max_stride: int | None = None

    anchors = ("convolution",)
    verb = "given its padding"

    def match(self, node: Node, program: Program) -> Padded | None:
        conv = Convolution.at(node)
        if conv is None or conv.transposed or op_name(conv.input) != "pad":
            return None
        return Padded(conv.input, conv)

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

    def replace(self, found: Padded, edit: Editor) -> None:
        found.conv.replace(edit, input=found.source, padding=found.padding)
