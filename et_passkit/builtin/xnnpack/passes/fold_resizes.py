"""``xnnpack.fold_resizes``"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.builtin.xnnpack.passes.floats import is_float_layer, is_live_float
from et_passkit.builtin.xnnpack.passes.picks import picks_of, sliced
from et_passkit.builtin.xnnpack.passes.storage import TO_FIRST, TO_LAST
from et_passkit.engine import (
    Convolution,
    Editor,
    Program,
    Refusal,
    Rewrite,
    float_weight,
    is_static,
    only_user,
    operand,
    require,
    shape,
)

_ZERO = -1  # The position of a padding's zero.
_MOST_WORK = 0.75  # Of the multiplications. The interleaving costs time too.
_MOST_GROWTH, _FEW_WEIGHTS = 2, 1 << 16


@dataclass(frozen=True)
class Phases:
    """One axis. The large image repeats each of the small one's ``positions`` ``factor`` times.

    Attributes:
        skipped: How many of those repeats are missing at its start.
        taps: Of the old kernel.
        outputs: The size of the result.
    """

    positions: list[int]
    factor: int
    skipped: int
    taps: int
    outputs: int

    @classmethod
    def of(cls, large: list[int], factor: int, taps: int) -> Phases:
        outputs = len(large) - taps + 1
        for skipped in range(factor):
            count = math.ceil((skipped + outputs) / factor) + math.ceil((taps - 1) / factor)
            small = [large[min(max(k * factor - skipped, 0), len(large) - 1)] for k in range(count)]
            if all(small[(k + skipped) // factor] == own for k, own in enumerate(large)):
                return cls(small, factor, skipped, taps, outputs)
        raise Refusal("its padding is none of the small image")

    @property
    def sums(self) -> Tensor:
        """For each phase and old tap, a one at the new tap that reads the same pixel."""
        return functional.one_hot(
            (torch.arange(self.factor)[:, None] + torch.arange(self.taps)) // self.factor
        ).double()

    @property
    def work(self) -> float:
        """The multiplications, as a share of the old."""
        taps = self.sums.shape[-1]
        return (len(self.positions) - taps + 1) * self.factor * taps / (self.outputs * self.taps)


@dataclass(frozen=True)
class Enlarged:
    source: Node
    conv: Convolution
    down: Phases
    across: Phases


class FoldResizes(Rewrite[Enlarged]):
    """After a nearest resize, neighbouring taps read the same pixel, so their weights can be added.

    conv3x3(pad(nearest(x, 2)))  ->  conv2x2(pad(x)) with a result for each of 4 phases, interleaved
    """

    anchors = ("upsample_nearest2d",)
    verb = "folded"

    def match(self, node: Node, program: Program) -> Enlarged | None:
        if not is_live_float(node, program) or not (large := picks_of(node, program)):
            return None
        factors = [max(len(large[axis]) // shape(operand(node))[axis], 1) for axis in (2, 3)]
        reader = only_user(node)
        while reader and (picks := picks_of(reader, program)) and picks.keys() <= large.keys():
            large |= {axis: [large[axis][k] for k in own] for axis, own in picks.items()}
            reader = only_user(reader)
        conv = reader and Convolution.at(reader)
        if not conv or conv.transposed or not conv.padding or not is_float_layer(conv, program):
            return None
        require({*conv.stride, *conv.dilation, conv.groups} == {1}, "the convolution is not plain")
        down, across = (
            Phases.of([_ZERO] * padding + large[axis] + [_ZERO] * padding, factor, taps)
            for axis, padding, factor, taps in zip(
                (2, 3), conv.padding, factors, conv.kernel, strict=True
            )
        )
        return Enlarged(operand(node), conv, down, across)

    def check(self, found: Enlarged, program: Program) -> None:
        old = float_weight(found.conv.weight, program).numel()
        if found.conv.bias:
            float_weight(found.conv.bias, program, "bias")
        require(is_static(*shape(found.source)), "XNNPACK slices no tensor of dynamic size")
        require(found.down.work * found.across.work <= _MOST_WORK, "it would save little")
        growth = math.prod(p.factor * p.sums.shape[-1] / p.taps for p in (found.down, found.across))
        is_small = growth <= _MOST_GROWTH or old * growth <= _FEW_WEIGHTS
        require(is_small, f"its weights would be {growth:.1f} times as many")

    def replace(self, found: Enlarged, edit: Editor) -> None:
        conv, down, across = found.conv, found.down, found.across
        old = float_weight(conv.weight, edit.program).double()
        weight = torch.einsum("oihw,phy,qwx->pqoiyx", old, down.sums, across.sums).flatten(0, 2)
        phases = down.factor * across.factor
        bias = conv.bias and float_weight(conv.bias, edit.program).repeat(phases)

        def folded(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            y = functional.conv2d(_padded(x, down, across), weight, bias).permute(TO_LAST)
            batch, height, width, _ = y.shape
            y = y.reshape(batch * height, width, down.factor, -1).transpose(1, 2)
            y = y.reshape(batch, height * down.factor, width * across.factor, -1)
            for axis, own in enumerate((down, across), 1):
                y = sliced(axis, range(own.skipped, own.skipped + own.outputs), y)
            return y.permute(TO_FIRST)

        edit = edit.before(conv.node)  # Its line has the work.
        edit.substitute(conv.node, edit.emit(folded, found.source, weight.float(), bias))


def _padded(x: Tensor, *axes: Phases) -> Tensor:
    zeros: list[int] = []
    for axis, phases in enumerate(axes, 2):
        pixels = [position for position in phases.positions if position != _ZERO]
        before = phases.positions.index(pixels[0])
        x = sliced(axis, pixels, x)
        zeros[:0] = before, len(phases.positions) - before - len(pixels)
    return functional.pad(x, zeros) if any(zeros) else x
