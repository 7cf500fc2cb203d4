"""``core.split_transposed_conv``"""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import (
    Convolution,
    Editor,
    Program,
    float_weight,
    require,
    same_size,
    shape,
)
from et_passkit.passes.axis_steps import reshaped
from et_passkit.passes.legalising import Legalising, require_plain_floats

_MOST_CONVOLUTIONS = 256  # Each is an operator for the vendor's compiler.
_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


class SplitTransposedConv(Legalising[Convolution]):
    """The outputs at one offset within the stride, a phase, are an ordinary convolution.

    conv_transpose(x, w, stride=s)  ->  crop(depth_to_space(conv(x, w[phase::s] reversed)))

    Traits:
        1d, 2d, 3d: It has so many spatial axes.
        grouped, depthwise, dilated, strided: It is that kind of convolution.
        by_1_or_2: All its strides are 1, or all are 2.
        overcropped: Its padding is as wide as its kernel.
        lopsided: Its padding differs between axes.
    """

    anchors = ("convolution",)
    verb = "split"

    def match(self, node: Node, program: Program) -> Convolution | None:
        conv = Convolution.at(node)
        return conv if conv and conv.transposed and self.is_wanted(_traits(conv)) else None

    def check(self, conv: Convolution, program: Program) -> None:
        require_plain_floats(conv.input, program)
        float_weight(conv.weight, program)
        if conv.bias is not None:
            float_weight(conv.bias, program, "bias")
        count = math.prod(conv.stride) // _packed(conv)
        require(count <= _MOST_CONVOLUTIONS, f"it would take {count} convolutions")

    def replace(self, conv: Convolution, edit: Editor) -> None:
        weight, packed = _dense(conv, float_weight(conv.weight, edit.program)), _packed(conv)
        counts = (*conv.stride[:-1], conv.stride[-1] // packed)
        weights = []
        for *outer, last in itertools.product(*map(range, counts)):
            phases = [_phase(weight, conv.stride, (*outer, last + k)) for k in range(packed)]
            weights.append(edit.constant(torch.cat(phases), "phase", [conv.weight]))
        bias = conv.bias
        if bias is not None and packed > 1:
            repeated = float_weight(bias, edit.program).repeat(packed)
            bias = edit.constant(repeated, "bias", [bias])
        edit.substitute(conv.node, edit.emit(_split, conv.input, weights, bias, conv, counts))


def _traits(conv: Convolution) -> dict[str, object]:
    """An axis of one position, under a kernel of one, has no say in ``by_1_or_2``."""
    axes = zip(conv.stride, conv.kernel, shape(conv.input)[2:], strict=True)
    strides = {step for step, size, n in axes if not (step == size == 1 and same_size(n, 1))}
    return {
        f"{len(conv.kernel)}d": True,
        "grouped": conv.groups > 1,
        "depthwise": conv.groups > 1 and conv.groups == shape(conv.weight)[0],
        "lopsided": len(set(conv.padding or ())) > 1,
        "strided": max(conv.stride) > 1,
        "dilated": max(conv.dilation) > 1,
        "overcropped": any(p >= k for p, k in zip(conv.padding or (), conv.kernel, strict=True)),
        "by_1_or_2": strides <= {1} or strides == {2},
    }


def _packed(conv: Convolution) -> int:
    """The phases of the last axis that share a convolution, as channels. Groups would part them."""
    return conv.stride[-1] if conv.groups == 1 else 1


def _dense(conv: Convolution, weight: Tensor) -> Tensor:
    """Outputs first. Along a strided axis: dilated with zeros, and a multiple of the stride."""
    weight = weight.unflatten(0, (conv.groups, -1)).transpose(1, 2).flatten(0, 1)
    for dim, (stride, dilation) in enumerate(zip(conv.stride, conv.dilation, strict=True), 2):
        if stride > 1:
            sizes, taps = list(weight.shape), torch.arange(weight.shape[dim]) * dilation
            sizes[dim] = (int(taps[-1]) // stride + 1) * stride
            weight = weight.new_zeros(sizes).index_copy(dim, taps, weight)
    return weight


def _phase(weight: Tensor, strides: tuple[int, ...], offsets: tuple[int, ...]) -> Tensor:
    taps = [slice(offset, None, stride) for offset, stride in zip(offsets, strides, strict=True)]
    return weight[slice(None), slice(None), *taps].flip(list(range(2, weight.dim())))


def _split(
    x: Tensor, weights: list[Tensor], bias: Tensor | None, conv: Convolution, counts: list[int]
) -> Tensor:
    wanted, rank = shape(conv.node)[2:], len(conv.kernel)
    dilation = [d if s == 1 else 1 for d, s in zip(conv.dilation, conv.stride, strict=True)]
    padding, starts = [], []
    for axis, (stride, crop) in enumerate(zip(conv.stride, conv.padding or (), strict=True)):
        reach = dilation[axis] * (weights[0].shape[2 + axis] - 1)
        after = -(-(crop + wanted[axis]) // stride) - x.shape[2 + axis]
        padding.append(max(reach - crop // stride, after, 0))
        starts.append(crop + (padding[-1] - reach) * stride)

    convolve = _CONVOLUTIONS[rank]
    parts = [convolve(x, weight, bias, 1, padding, dilation, conv.groups) for weight in weights]
    for axis in reversed(range(rank)):
        # With the channels last, phases that are joined along the next axis are interleaved.
        count, inner = counts[axis], 1 if axis == rank - 1 else axis + 3
        groups = [parts[start : start + count] for start in range(0, len(parts), count)]
        sizes = list(parts[0].shape[2:])
        sizes[axis] *= conv.stride[axis]
        parts = [torch.cat(group, inner) if count > 1 else group[0] for group in groups]
        channels = parts[0].shape[1] // (conv.stride[axis] if inner == 1 else 1)
        parts = [reshaped(part, len(x), channels, *sizes) for part in parts]
    (y,) = parts
    for dim, (start, size) in enumerate(zip(starts, wanted, strict=True), 2):
        y = torch.ops.aten.slice(y, dim, start, start + size) if y.shape[dim] > size else y
    return y
