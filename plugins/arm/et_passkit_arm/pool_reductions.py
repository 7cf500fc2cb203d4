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
from et_passkit_arm.limits import MAX_WINDOW
from et_passkit_arm.storage import (
    channel_axis,
    channels_first,
    channels_last,
    require_static_float32,
)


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

    def pooled(self, x: torch.Tensor) -> torch.Tensor:
        if (self.channel, self.image) == (1, (len(x), *x.shape[2:])):
            means = functional.avg_pool2d(x, self.window, stride=(1, 1))
        else:
            order = [*(axis for axis in range(x.dim()) if axis != self.channel), self.channel]
            image = channels_first(x.permute(order).reshape(*self.image, -1))
            means = channels_last(functional.avg_pool2d(image, self.window, stride=(1, 1)))
            kept = [1 if axis in self.dims else x.shape[axis] for axis in order]
            means = means.reshape(kept).permute(inverse_permutation(order))
        means = means.reshape(shape(self.result))
        return means if math.isclose(self.gain, 1) else means * self.gain


@dataclass(frozen=True)
class PoolReductions(Rewrite[Reduction]):
    """The NPU sums only along channels, so a sum over pixels transposes its whole input.

        x.mean((2, 3))  ->  avg_pool2d(x, (h, w), stride=1)
        x.sum((2, 3))   ->  avg_pool2d(x, (h, w), stride=1) * (h * w)

    The default stride, that of the window, would send the pool to the CPU.

    Attributes:
        pools_batches: Whether the chip pools more than one image at a time.
        max_pixels: Above this many, the chip's transpose and sum are faster than its pool.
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
        if channel in dims or over_tokens:
            return None
        require_static_float32(x, node)
        axes = [axis for axis in range(rank) if axis != channel]
        first, last = axes.index(dims[0]), axes.index(dims[-1]) + 1
        require(axes[first:last] == dims, "its dims are not neighbours")
        sizes = [shape(x)[axis] for axis in axes]
        count = math.prod(sizes[first:last])
        if count == 1:
            return None
        require(
            count <= (self.max_pixels or count), f"{count} pixels are summed faster as they are"
        )
        image, window = self._as_image(sizes[:first], sizes[first:last], sizes[last:])
        require(max(window) <= MAX_WINDOW, f"a window of {max(window)} is above the chip's")
        result, gain = _with_scaling(node, count if op_name(node) == "sum" else 1)
        return Reduction(x, result, channel, dims, image, window, gain)

    def replace(self, found: Reduction, edit: Editor) -> None:
        edit.substitute(found.result, edit.emit(found.pooled, found.input))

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
