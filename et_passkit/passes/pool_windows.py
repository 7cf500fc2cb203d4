"""Which positions each output of a pool reads, for every spelling of a pool."""

from __future__ import annotations

import re
from dataclasses import dataclass

from torch.fx import Node

from et_passkit.engine import arguments, is_static, is_tensor, op_name, shape, value
from et_passkit.passes.axis_steps import Axis, spatial_axes

POOLS = [
    f"{kind}_pool{rank}d{suffix}"
    for kind in ("avg", "max", "adaptive_avg", "adaptive_max")
    for rank in (1, 2, 3)
    for suffix in ("", "_with_indices")[: 1 + (kind == "max")]
]


@dataclass(frozen=True)
class Windows:
    """The windows along one axis. ``stride`` is None where they are spread over it unevenly.

    Attributes:
        counts_padding: Whether the padding that a window covers is part of its average's divisor.
    """

    axis: Axis
    count: int
    kernel: int
    stride: int | None
    padding: int = 0
    dilation: int = 1
    counts_padding: bool = False

    @classmethod
    def adaptive(cls, axis: Axis, count: int) -> Windows:
        spread = cls(axis, count, 0, None).positions()
        kernel, step = len(spread[0]), spread[min(1, count - 1)].start
        is_even = all(w == range(k * step, k * step + kernel) for k, w in enumerate(spread))
        if count == 1 or (is_even and step):
            return cls(axis, count, kernel, step or 1)
        return cls(axis, count, max(map(len, spread)), None)

    def positions(self) -> list[range]:
        """Without those in the padding."""
        size, count = self.axis.size, self.count
        if self.stride is None:
            return [range(k * size // count, -(-(k + 1) * size // count)) for k in range(count)]
        return [
            range(max(start, start % self.dilation), min(start + self.span, size), self.dilation)
            for start in self._starts
        ]

    def divisors(self) -> list[int]:
        if not self.counts_padding:
            return list(map(len, self.positions()))
        return [min(self.kernel, self.axis.size + self.padding - start) for start in self._starts]

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the axis."""
        return max(self._starts[-1] + self.span - self.axis.size, 0) if self.stride else 0

    @property
    def are_tiles(self) -> bool:
        is_inside = not (self.padding or self.overhang)
        return self.kernel == self.stride and self.dilation == 1 and is_inside

    @property
    def change_nothing(self) -> bool:
        return self.kernel == 1 and self.stride == 1

    @property
    def _starts(self) -> range:
        assert self.stride is not None
        return range(-self.padding, self.count * self.stride - self.padding, self.stride)


@dataclass(frozen=True)
class Pool:
    node: Node
    input: Node
    windows: list[Windows]

    @classmethod
    def at(cls, node: Node) -> Pool | None:
        """None if a size is dynamic, or nothing comes out."""
        args, rank = arguments(node), int(re.sub(r"\D", "", op_name(node)))
        sizes = (value(node) if is_tensor(node) else value(node)[0]).shape
        if not is_static(*sizes, *shape(args["input"])) or len(node.all_input_nodes) > 1:
            return None
        if not sizes.numel():
            return None
        axes, counts = spatial_axes(value(args["input"]), rank), list(map(int, sizes[-rank:]))
        if "output_size" in args:
            return cls(node, args["input"], list(map(Windows.adaptive, axes, counts)))
        kernel = args["kernel_size"]
        settings = kernel, args["stride"] or kernel, args["padding"], args.get("dilation", [1])
        per_axis = (list(setting) * (rank // len(setting)) for setting in settings)
        counts_padding = [args.get("count_include_pad", False)] * rank
        return cls(node, args["input"], list(map(Windows, axes, counts, *per_axis, counts_padding)))

    @property
    def is_average(self) -> bool:
        return "avg" in op_name(self.node)

    @property
    def is_adaptive(self) -> bool:
        return op_name(self.node).startswith("adaptive")

    @property
    def divisor(self) -> int | None:
        return arguments(self.node).get("divisor_override")
