"""Steps along one axis of an image, built from what every NPU has.

Pools and resizes treat each spatial axis alone, so a list of steps can stand for any of them.
Reshapes are written with the channels last, where they move no bytes on an NPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from et_passkit.engine import require

Step = Callable[[Tensor], Tensor]
"""From one image of rank 4 to the next. It is traced, so its weights are made beforehand."""

HEIGHT, WIDTH = 2, 3
MOST_PHASES = 16
"""Each phase of an interleaving is an operator. Above this, one matrix compiles faster."""
_MOST_WEIGHTS = 1 << 20  # Of one matrix. They are mostly zeros, which compilers compress.


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a layer's input, as the ``dim`` of an image that a step will get."""

    dim: int
    size: int
    channels: int
    dtype: torch.dtype

    def pair(self, own: int, other: int) -> tuple[int, int]:
        """A setting for height and width."""
        return (own, other) if self.dim == HEIGHT else (other, own)

    def filter(self, taps: Tensor, stride: int = 1, padding: int = 0) -> Step:
        """A convolution along this axis. Unlike a pool's, its result gets a scale of its own."""
        kernel = taps.reshape(self.pair(len(taps), 1))
        return self.depthwise(kernel, self.pair(stride, 1), self.pair(padding, 0))

    def depthwise(
        self, kernel: Tensor, stride: Sequence[int] = (1, 1), padding: Sequence[int] = (0, 0)
    ) -> Step:
        """One kernel for every channel."""
        weight = kernel.to(self.dtype).repeat(self.channels, 1, 1, 1)
        return lambda x: functional.conv2d(x, weight, None, stride, padding, 1, self.channels)

    def require_room_for_matrix(self, outputs: int) -> None:
        weights = self.size * outputs
        require(weights <= _MOST_WEIGHTS, f"it would take a matrix of {weights:,} weights")

    def multiply(self, matrix: Tensor) -> Step:
        """Any linear map, with a row for each output."""
        weight = matrix.to(self.dtype).contiguous()
        if self.dim == WIDTH:
            return lambda x: functional.linear(x, weight)
        return lambda x: functional.linear(x.transpose(2, 3), weight).transpose(2, 3)

    def interleave(self, phases: Sequence[Tensor]) -> Tensor:
        """The first position of each phase, then the second of each, and so on."""
        if len(phases) == 1:
            return phases[0]
        batch, channels, *sizes = phases[0].shape
        sizes[self.dim - HEIGHT] *= len(phases)
        joined = torch.cat(list(phases), WIDTH if self.dim == HEIGHT else 1)
        return reshaped(joined, batch, channels, *sizes)

    def tiles(self, length: int, reduce: Step) -> Step:
        """Reduce each run of ``length`` positions as the whole axis of an image: with no stride."""

        def step(x: Tensor) -> Tensor:
            count = self.size // length
            x = take(x, self.dim, range(count * length))
            batch, channels, height, width = x.shape
            if self.dim == HEIGHT:
                runs = reshaped(x, batch * count, channels, length, width)
                return reshaped(reduce(runs), batch, channels, count, width)
            runs = reshaped(x, 1, channels, batch * height * count, length)
            return reshaped(reduce(runs), batch, channels, height, count)

        return step


def spatial_axes(like: Tensor, count: int) -> list[Axis]:
    """The last ``count`` axes. The one before them holds the channels."""
    dims = [HEIGHT] * (count - 1) + [WIDTH]
    channels, *sizes = map(int, like.shape[-count - 1 :])
    return [Axis(dim, size, channels, like.dtype) for dim, size in zip(dims, sizes, strict=True)]


def separably(x: Tensor, *steps: Step) -> Tensor:
    """Apply a step for each of one to three `spatial_axes`, with or without a batch."""
    if all(step is unchanged for step in steps):
        return x  # Vela fails on a delegate of reshapes that undo each other.
    if x.dim() == len(steps) + 1:
        return separably(x.unsqueeze(0), *steps).squeeze(0)
    if len(steps) == 1:
        return steps[0](x.unsqueeze(2)).squeeze(2)
    if len(steps) == 2:
        return steps[1](steps[0](x))
    batch, channels, depth, height, width = x.shape
    x = steps[0](reshaped(x, batch, channels, depth, height * width))
    planes = separably(reshaped(x, -1, channels, height, width), *steps[1:])
    return reshaped(planes, batch, channels, -1, *planes.shape[2:])


def unchanged(x: Tensor) -> Tensor:
    return x


def progressions(indices: Sequence[int]) -> list[range]:
    """The fewest rising ranges that list the indices, one after the other."""
    found: list[range] = []
    for index in indices:
        last = found[-1] if found else range(0)
        if len(last) == 1 and index > last.start:
            found[-1] = range(last.start, index + 1, index - last.start)
        elif len(last) > 1 and index == last[-1] + last.step:
            found[-1] = range(last.start, index + 1, last.step)
        else:
            found.append(range(index, index + 1))
    return found


def take(x: Tensor, dim: int, indices: Sequence[int]) -> Tensor:
    """``index_select`` as slices and a ``cat``."""
    ranges = progressions(indices)
    slices = {
        part: torch.ops.aten.slice(x, dim, part.start, part.stop, part.step)
        if len(part) < x.shape[dim]
        else x
        for part in ranges
    }
    parts = [slices[part] for part in ranges]
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def reshaped(x: Tensor, batch: int, channels: int, *sizes: int) -> Tensor:
    """The same bytes in another shape, if the channels are stored last."""
    if x.shape == (batch, channels, *sizes):
        return x
    last = x.permute(0, *range(2, x.dim()), 1).reshape(batch, *sizes, channels)
    return last.permute(0, len(sizes) + 1, *range(1, len(sizes) + 1))
