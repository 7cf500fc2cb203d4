"""``xnnpack.split_depthwise``"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.builtin.xnnpack.passes.floats import is_live_float
from et_passkit.builtin.xnnpack.passes.runs import view_sizes
from et_passkit.engine import (
    Convolution,
    Editor,
    Program,
    Rewrite,
    require,
    shape,
)

_TILES = (3, 4, 9, 25)  # The taps of XNNPACK's depthwise kernels, on every architecture.
_SUM_COST = 12  # Of one more result to write and add, in taps.
_MOST_PARTS, _MOST_PAIRS = 64, 4


@dataclass(frozen=True)
class Comb:
    """Some evenly spaced taps along one axis, and the padding that they alone would need."""

    taps: range
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def padding(self) -> int:
        return max(min(self.before, self.after), 0)


class SplitDepthwise(Rewrite[tuple[Convolution, list[tuple[Comb, ...]]]]):
    """Above 25 taps XNNPACK takes a depthwise convolution channel by channel, ten times slower.

    7x7  ->  its middle rows as a 3x7, plus two 2x7 with the dilations 6 and 4

    A quantized layer is split in float, with its rounded weights, so that it is rounded only once.
    """

    anchors = ("convolution",)
    verb = "split"

    def match(
        self, node: Node, program: Program
    ) -> tuple[Convolution, list[tuple[Comb, ...]]] | None:
        conv = Convolution.at(node)
        if not (conv and conv.is_depthwise and shape(conv.weight)[0] == conv.groups):
            return None
        if len(conv.kernel) > 2 or math.prod(conv.kernel) <= _TILES[-1]:
            return None
        if not is_live_float(node, program):
            return None
        best = min(itertools.product(*map(_partitions, conv.kernel)), key=_cost)
        require(math.prod(map(len, best)) <= _MOST_PARTS, f"it would take over {_MOST_PARTS} parts")
        axes = [[_comb(conv, axis, taps) for taps in own] for axis, own in enumerate(best)]
        return conv, list(itertools.product(*axes, *[[Comb(range(1))]] * (2 - len(axes))))

    def check(self, found: tuple[Convolution, list[tuple[Comb, ...]]], program: Program) -> None:
        conv, parts = found
        dynamic = view_sizes(conv.input).count(-1)
        crops = any(min(comb.before, comb.after) < 0 for part in parts for comb in part)
        require(not (crops and dynamic), "its parts would crop an image of dynamic size")
        require(len(conv.kernel) == 2 or dynamic < 2, "it has two dynamic sizes")
        require(program.constant(conv.weight) is not None, "its weight is not a constant")

    def replace(self, found: tuple[Convolution, list[tuple[Comb, ...]]], edit: Editor) -> None:
        conv, parts = found
        is_signal, whole = len(conv.kernel) == 1, edit.program.constant(conv.weight)
        assert whole is not None
        whole = whole[..., None] if is_signal else whole
        weights = [whole[:, :, list(down.taps)][..., list(across.taps)] for down, across in parts]

        def summed(x: Tensor, bias: Tensor | None, weights: list[Tensor]) -> Tensor:
            image = x.view(*view_sizes(conv.input), 1) if is_signal else x
            biases = [bias, *[None] * (len(parts) - 1)]
            results = map(functools.partial(_part, image), parts, weights, biases)
            y = functools.reduce(operator.add, results)
            return y.reshape(view_sizes(conv.node)) if is_signal else y

        edit.substitute(conv.node, edit.emit(summed, conv.input, conv.bias, weights))


def _partitions(count: int) -> list[list[range]]:
    """Ways to share out the taps: in turns, or in mirrored pairs around a block in the middle."""
    in_turns = [[range(k, count, step) for k in range(step)] for step in range(1, count + 1)]
    in_pairs = [
        [
            range(pairs, count - pairs),
            *(range(k, count, count - 1 - 2 * k)[:2] for k in range(pairs)),
        ]
        for pairs in range(1, min((count + 1) // 2, _MOST_PAIRS + 1))
    ]
    return in_pairs + in_turns[:_MOST_PARTS]


def _cost(axes: tuple[list[range], ...]) -> float:
    """Of equal ones the first wins, which is in pairs and so needs no uneven padding."""
    most = math.prod(max(map(len, parts)) for parts in axes)
    tile = next((tile for tile in _TILES if most <= tile), math.inf)
    return math.prod(map(len, axes)) * (tile + _SUM_COST)


def _comb(conv: Convolution, axis: int, taps: range) -> Comb:
    assert conv.padding is not None  # Edge has padding in numbers.
    step, padding = conv.dilation[axis], conv.padding[axis]
    before, after = padding - taps[0] * step, padding - (conv.kernel[axis] - 1 - taps[-1]) * step
    return Comb(taps, conv.stride[axis], step * taps.step, before, after)


def _part(x: Tensor, combs: tuple[Comb, ...], weight: Tensor, bias: Tensor | None) -> Tensor:
    """XNNPACK folds a padding into the convolution that reads it."""
    for dim, comb in enumerate(combs, 2):
        start, cut = max(-comb.before, 0), max(-comb.after, 0)
        x = x.narrow(dim, start, x.shape[dim] - start - cut) if start or cut else x
    uneven = [max(side - c.padding, 0) for c in combs[::-1] for side in (c.before, c.after)]
    x = functional.pad(x, uneven) if any(uneven) else x
    stride, padding, dilation = zip(
        *((c.stride, c.padding, c.dilation) for c in combs), strict=True
    )
    return functional.conv2d(x, weight, bias, stride, padding, dilation, len(weight))
