"""``arm.pool_reductions``"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    inverse_permutation,
    only_user,
    op_name,
    reduced_axes,
    require,
    shape,
)
from et_passkit_arm.planning.limits import BRICK_DEPTH, MAX_KERNEL
from et_passkit_arm.storage import (
    channel_axis,
    channels_first,
    channels_last,
    require_static_float32,
)

# A convolution takes as long for a few channels as for two bricks of them; a transpose does not.
# By Vela's estimates on the U65 and U85, 8 channels gain at 8x8 pixels, and 16 lose at 16x16.
_PIXELS_AT_ANY_DEPTH = 64


@dataclass(frozen=True)
class Reduction:
    """A mean over ``window`` of the input seen as one ``image``, times ``gain``."""

    input: Node
    result: Node
    channel: int
    dims: list[int]
    image: tuple[int, int, int]
    window: tuple[int, int]
    gain: float

    def weight(self) -> torch.Tensor:
        channels = shape(self.input)[self.channel]
        return torch.full((channels, 1, *self.window), self.gain / math.prod(self.window))

    def convolved(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if (self.channel, self.image) == (1, (len(x), *x.shape[2:])):
            return functional.conv2d(x, weight, groups=len(weight)).reshape(shape(self.result))
        order = [*(axis for axis in range(x.dim()) if axis != self.channel), self.channel]
        image = channels_first(x.permute(order).reshape(*self.image, -1))
        sums = channels_last(functional.conv2d(image, weight, groups=len(weight)))
        kept = [1 if axis in self.dims else x.shape[axis] for axis in order]
        return sums.reshape(kept).permute(inverse_permutation(order)).reshape(shape(self.result))


@dataclass(frozen=True)
class PoolReductions(Rewrite[Reduction]):
    """The NPU sums only along channels, so a sum over pixels transposes its whole input.

        x.sum((2, 3))   ->  depthwise_conv(x, ones(h, w))
        x.mean((2, 3))  ->  depthwise_conv(x, ones(h, w) / (h * w))

    An average pool would be faster still, but its result shares its input's scale, and a mean is
    often far smaller than its input. A convolution has a scale of its own, and equal weights
    quantize exactly.

    Attributes:
        pools_batches: Whether the chip takes more than one image at a time.
        max_pixels: Above this many, the chip's transpose and sum are faster.
    """

    pools_batches: bool = False
    max_pixels: int | None = None

    anchors = ("mean", "sum")
    verb = "pooled"

    def match(self, node: Node, program: Program) -> Reduction | None:
        args = arguments(node)
        x, rank = args["input"], len(shape(args["input"]))
        if rank < 3 or not args.get("dim") or program.is_constant(x):
            return None
        if op_name(x) == "avg_pool2d":  # Little is left, and a mean has the finer scale.
            return None
        dims, channel = reduced_axes(node), channel_axis(x)
        over_tokens = len(dims) == 1 and channel == rank - 1
        # Vela's estimate for a 1-D signal is lower with the stock sum, on every chip.
        over_time = rank == 3 and op_name(x) not in ("view", "flatten")
        if channel in dims or over_tokens or over_time:
            return None
        require_static_float32(x, node)
        axes = [axis for axis in range(rank) if axis != channel]
        first, last = axes.index(dims[0]), axes.index(dims[-1]) + 1
        require(axes[first:last] == dims, "its dims are not neighbours")
        sizes = [shape(x)[axis] for axis in axes]
        count = math.prod(sizes[first:last])
        if count == 1:
            return None
        limit = _PIXELS_AT_ANY_DEPTH if shape(x)[channel] < 2 * BRICK_DEPTH else count
        limit = min(limit, self.max_pixels or limit)
        require(count <= limit, f"{count} pixels are summed faster as they are")
        image, window = self._as_image(sizes[:first], sizes[first:last], sizes[last:])
        require(max(window) <= MAX_KERNEL, f"a window of {max(window)} is above the chip's")
        require(not program.in_branch(node), "a branch cannot own its weights")
        result, gain = _with_scaling(node, count if op_name(node) == "sum" else 1)
        return Reduction(x, result, channel, dims, image, window, gain)

    def replace(self, found: Reduction, edit: Editor) -> None:
        weight = edit.constant(found.weight(), "window", sources=())
        edit.substitute(found.result, edit.emit(found.convolved, found.input, weight))

    def _as_image(
        self, before: list[int], reduced: list[int], after: list[int]
    ) -> tuple[tuple[int, int, int], tuple[int, int]]:
        """The batch, height and width in which the reduced axes are a window, and that window."""
        outer, count, inner = map(math.prod, (before, reduced, after))
        batched = outer == 1 or self.pools_batches
        if inner > 1:
            require(batched, "the chip pools one image at a time")
            return (outer, count, inner), (count, 1)
        if batched and len(reduced) > 1:
            return (outer, reduced[0], count // reduced[0]), (reduced[0], count // reduced[0])
        return (1, outer, count), (1, count)


def _with_scaling(node: Node, gain: float) -> tuple[Node, float]:
    """Take in the division that turns a sum into a mean."""
    user = only_user(node)
    if user is None or op_name(user) not in ("mul", "div"):
        return node, gain
    args = arguments(user)
    factor = args["other"]
    if not isinstance(factor, int | float) or not factor or args.get("rounding_mode"):
        return node, gain
    return user, gain * factor if op_name(user) == "mul" else gain / factor
