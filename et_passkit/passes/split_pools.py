"""``core.split_pools``"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import Editor, Program, require, shape
from et_passkit.passes.axis_steps import HEIGHT, Step, progressions, separably, take, unchanged
from et_passkit.passes.legalising import (
    Legalising,
    require_plain_floats,
    require_values_alone,
    substitute_results,
)
from et_passkit.passes.pool_windows import POOLS, Pool, Windows

_SMALL_KERNEL = 8  # Up to this, the U55 can leave padding out of an average.
_MOST_SLICES = 256  # For one axis. Each is an operator for the vendor's compiler.


@dataclass(frozen=True)
class SplitPools(Legalising[tuple[Pool, list[Step]]]):
    """Any pool is one pool along each axis in turn, and each of those has a form that chips take.

        average, even windows    ->  a depthwise convolution, with the edges scaled
        average, uneven windows  ->  a linear layer
        max, windows that tile   ->  max_pool2d(x with a window in each row, stride=1)
        max, any other           ->  the maximum of slices of max_pool2d(x, stride=1)

    Attributes:
        max_stride: A longer stride is a ``long_stride``, and none is emitted in a max pool.
        max_kernel: Likewise a ``long_kernel``.
        max_taps: The longest kernel of a convolution.

    Traits:
        average, max, adaptive: It is that kind of pool.
        1d, 2d, 3d: It has so many spatial axes.
        padded, dilated, strided: It is so on some axis.
        unbatched: It has no batch axis.
        batched: Its batch is above one.
        of_an_input: It reads an input of the model.
        global: It has one window.
        overhanging: ``ceil_mode`` adds a last window.
        uneven: No stride describes its adaptive windows.
        tiling: Its stride equals its kernel on some axis.
        even_tiles: It tiles all axes without padding, and its kernels are even and above 2.
        long_stride, long_kernel: It is above ``max_stride``, or ``max_kernel``.
        wide_edges: Its kernel is above 8, and the windows at the edge have a divisor of their own.
        divisor: It has a ``divisor_override``.
    """

    max_stride: int | None = None
    max_kernel: int | None = None
    max_taps: int | None = None

    anchors = POOLS

    def match(self, node: Node, program: Program) -> tuple[Pool, list[Step]] | None:
        pool = Pool.at(node)
        if pool is None or self._is_one_step(pool) or not self.is_wanted(self._traits(pool)):
            return None
        require_plain_floats(pool.input, program)
        require_values_alone(node)
        if not pool.is_average:
            return pool, [self._maximum(windows) for windows in pool.windows]
        # A fixed divisor belongs to no axis, so the first takes all of it.
        divisors = [pool.divisor, *[pool.divisor and 1] * (len(pool.windows) - 1)]
        return pool, list(map(self._average, pool.windows, divisors))

    def replace(self, match: tuple[Pool, list[Step]], edit: Editor) -> None:
        pool, steps = match
        substitute_results(edit, pool.node, [edit.emit(separably, pool.input, *steps)])

    def _is_one_step(self, pool: Pool) -> bool:
        """Whether it is a max pool such as this pass builds, which has no simpler form."""
        if pool.is_average or pool.is_adaptive or len(pool.windows) != 2:
            return False
        acting = [windows for windows in pool.windows if not windows.change_nothing]
        is_one_pool = len(acting) == 1 and self._fits_one_pool(acting[0])
        return is_one_pool and len(shape(pool.input)) == 4

    def _fits_one_pool(self, windows: Windows) -> bool:
        is_long = _exceeds(windows.kernel, self.max_kernel)
        return windows.dilation == 1 and not (is_long or _exceeds(windows.stride, self.max_stride))

    def _traits(self, pool: Pool) -> dict[str, object]:
        axes, sizes = pool.windows, shape(pool.input)
        has_edges = any(len(set(windows.divisors())) > 1 for windows in axes)
        return {
            "average" if pool.is_average else "max": True,
            "adaptive": pool.is_adaptive,
            f"{len(axes)}d": True,
            "unbatched": len(sizes) == len(axes) + 1,
            "batched": len(sizes) > len(axes) + 1 and sizes[0] > 1,
            "padded": any(windows.padding for windows in axes),
            "overhanging": any(windows.overhang > windows.padding for windows in axes),
            "dilated": any(windows.dilation > 1 for windows in axes),
            "strided": any(windows.stride != 1 for windows in axes),
            "uneven": any(windows.stride is None for windows in axes),
            "long_stride": any(_exceeds(windows.stride, self.max_stride) for windows in axes),
            "long_kernel": any(_exceeds(windows.kernel, self.max_kernel) for windows in axes),
            "wide_edges": has_edges and any(windows.kernel > _SMALL_KERNEL for windows in axes),
            "tiling": any(windows.kernel == windows.stride != 1 for windows in axes),
            "even_tiles": all(w.are_tiles and w.kernel % 2 == 0 and w.kernel > 2 for w in axes),
            "of_an_input": pool.input.op == "placeholder",
            "divisor": pool.divisor is not None,
            "global": all(windows.count == 1 for windows in axes),
        }

    def _average(self, windows: Windows, divisor: int | None) -> Step:
        axis, kernel, stride = windows.axis, windows.kernel, windows.stride
        divisors = [divisor] * windows.count if divisor else windows.divisors()
        if windows.change_nothing and set(divisors) == {1}:
            return unchanged
        if stride is None or _exceeds(kernel, self.max_taps):
            axis.require_room_for_matrix(windows.count)
            matrix = torch.zeros(windows.count, axis.size, dtype=torch.float64)
            for row, window, size in zip(matrix, windows.positions(), divisors, strict=True):
                row[window.start : window.stop] = 1 / size
            return axis.multiply(matrix)
        taps = torch.full((kernel,), 1 / max(divisors), dtype=torch.float64)
        is_long = _exceeds(stride, self.max_stride)
        if is_long and windows.are_tiles:
            return axis.tiles(kernel, axis.filter(taps))
        own_padding = 0 if is_long or windows.overhang > windows.padding else windows.padding
        sums = axis.filter(taps, stride, own_padding)
        sides = (0, 0) * (axis.dim == HEIGHT) + (windows.padding, windows.overhang)
        gains = max(divisors) / torch.tensor(divisors, dtype=axis.dtype)
        gains = gains.view(1, 1, *axis.pair(-1, 1))

        def step(x: Tensor) -> Tensor:
            y = sums(functional.pad(x, sides) if any(sides) and not own_padding else x)
            return y * gains if len(set(divisors)) > 1 else y

        return step

    def _maximum(self, windows: Windows) -> Step:
        axis, kernel, stride = windows.axis, windows.kernel, windows.stride
        if windows.change_nothing:
            return unchanged

        def pool(kernel: int, stride: int = 1, padding: int = 0, ceil_mode: bool = False) -> Step:
            settings = axis.pair(kernel, 1), axis.pair(stride, 1), axis.pair(padding, 0), 1
            return lambda x: functional.max_pool2d(x, *settings, ceil_mode)

        if stride and self._fits_one_pool(windows):
            return pool(kernel, stride, windows.padding, windows.overhang > windows.padding)
        if windows.are_tiles and not _exceeds(kernel, self.max_kernel):
            return axis.tiles(kernel, pool(kernel))

        # Runs of one length cover every window, since a maximum may read a position twice.
        positions = windows.positions()
        require(all(positions), "a window holds padding alone")
        run = 1 if windows.dilation > 1 else min(*map(len, positions), self.max_kernel or kernel)
        covers = [
            [window[min(start, len(window) - run)] for window in positions]
            for start in range(0, max(map(len, positions)), run)
        ]
        slices = sum(len(progressions(starts)) for starts in covers)
        require(slices <= _MOST_SLICES, f"its windows would take {slices:,} slices")

        def step(x: Tensor) -> Tensor:
            runs = pool(run)(x) if run > 1 else x
            return functools.reduce(torch.maximum, [take(runs, axis.dim, c) for c in covers])

        return step


def _exceeds(size: int | None, limit: int | None) -> bool:
    return size is not None and limit is not None and size > limit
