"""Other ways to write one convolution. Each gives the very same codes, and Vela picks the fastest.

Which one wins depends on the chip's blocks and on where the weights lie, so no rule decides here.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import Editor, Program, Rewrite, only_user, op_name
from et_passkit_arm.passes.tosa import nodes
from et_passkit_arm.passes.tosa.estimator import Estimator
from et_passkit_arm.passes.tosa.layer import Layer, Site
from et_passkit_arm.planning.limits import BRICK_DEPTH, MAX_KERNEL, MAX_SIDE, MAX_STRIDE

# A layer alone must gain this share. A reshape keeps its neighbours from storing bricks.
_LEAST_GAIN = 0.03
_MOST_WEIGHTS = 2**20  # Vela takes about a second to compress them, for each spelling.
_DEEPEST_PACK = 4 * BRICK_DEPTH


@dataclass(frozen=True)
class Respelling(Rewrite[tuple[Site, Layer]]):
    estimator: Estimator

    anchors = nodes.CONVOLUTIONS

    @abstractmethod
    def spellings(self, layer: Layer) -> Iterator[Layer]: ...

    def match(self, node: Node, program: Program) -> tuple[Site, Layer] | None:
        site = Site.at(node, program)
        if site is None or site.layer.weight.numel() > _MOST_WEIGHTS:
            return None
        others = list(filter(_fits_the_chip, self.spellings(site.layer)))
        if self.estimator.chains_elementwise and _feeds_elementwise(site):
            others = [layer for layer in others if layer.result == site.layer.result]
        if not others or not _fits_the_chip(site.layer):
            return None
        best = min(others, key=self.estimator.of_layer)
        gains = self.estimator.of_layer(best) < (1 - _LEAST_GAIN) * self.estimator.of_layer(
            site.layer
        )
        return (site, best) if gains else None

    def replace(self, match: tuple[Site, Layer], edit: Editor) -> None:
        site, layer = match
        site.respell(layer, edit)


class FitKernels(Respelling):
    """Outer taps of zero cost as much as any. Where they spare the backend's crop, they may pay."""

    def spellings(self, layer: Layer) -> Iterator[Layer]:
        if layer.dilation != (1, 1) or not layer.weight.any():
            return
        _, rows, columns, _ = layer.weight.nonzero(as_tuple=True)
        empty = [
            taps
            for axis, used in enumerate((rows, columns))
            for taps in (
                min(int(used.min()), layer.pad[2 * axis]),
                layer.kernel[axis] - 1 - int(used.max()),
            )
        ]
        trimmed = [-min(taps, max(side, 0)) for taps, side in zip(empty, layer.pad, strict=True)]
        for growth in (trimmed, [max(-side, 0) for side in layer.pad]):
            if any(growth):
                yield replace(
                    layer,
                    weight=functional.pad(layer.weight, (0, 0, *growth[2:], *growth[:2])),
                    pad=tuple(map(sum, zip(layer.pad, growth, strict=True))),
                )


class FillDepthwise(Respelling):
    """A depthwise layer of few channels uses few multipliers. A dense one can use them all."""

    def spellings(self, layer: Layer) -> Iterator[Layer]:
        channels, outputs = layer.image[3], len(layer.weight)
        if layer.is_depthwise and channels <= BRICK_DEPTH:
            reads = functional.one_hot(torch.arange(outputs) // (outputs // channels), channels)
            weight = layer.weight * reads[:, None, None].to(torch.int8)
            yield replace(layer, weight=weight, is_depthwise=False)


class PackColumns(Respelling):
    """Neighbouring pixels as the channels of one, which fills more of the multipliers."""

    def spellings(self, layer: Layer) -> Iterator[Layer]:
        if (layer.is_depthwise and layer.image[3] > 1) or layer.dilation[1] != 1:
            return
        for pack in (2, 3, 4):
            outputs = pack // math.gcd(pack, layer.stride[1])
            is_whole = layer.image[2] % pack == 0 and layer.result[2] % outputs == 0
            if is_whole and layer.image[3] * pack <= _DEEPEST_PACK:
                yield _packed(layer, pack, outputs)


def _packed(layer: Layer, pack: int, outputs: int) -> Layer:
    """``pack`` columns become one, and so do ``outputs`` columns of the result."""
    batch, height, width, channels = layer.image
    left, stride = math.ceil(layer.pad[2] / pack), outputs * layer.stride[1] // pack
    starts = [left * pack - layer.pad[2] + k * layer.stride[1] for k in range(outputs)]
    taps = math.ceil((starts[-1] + layer.kernel[1]) / pack)
    right = (layer.result[2] // outputs - 1) * stride + taps - left - width // pack
    shifted = [
        functional.pad(layer.weight, (0, 0, start, taps * pack - start - layer.kernel[1]))
        for start in starts
    ]
    return replace(
        layer,
        image=(batch, height, width // pack, channels * pack),
        weight=torch.cat(shifted).unflatten(2, (taps, pack)).flatten(3),
        bias=layer.bias.repeat(outputs),
        scales=layer.scales * outputs,
        stride=(layer.stride[0], stride),
        pad=(*layer.pad[:2], left, right),
        is_depthwise=False,
    )


def _fits_the_chip(layer: Layer) -> bool:
    spans = [(k - 1) * d + 1 for k, d in zip(layer.kernel, layer.dilation, strict=True)]
    return (
        max(layer.stride) <= MAX_STRIDE
        and max(spans) <= MAX_KERNEL
        and max(layer.image) <= MAX_SIDE
        and all(side < spans[k // 2] for k, side in enumerate(layer.pad))
    )


def _feeds_elementwise(site: Site) -> bool:
    """The backend widens each operand of an elementwise operator with a rescale."""
    user = only_user(site.tail[-1])
    return user is not None and op_name(user) == "tosa.RESCALE"
