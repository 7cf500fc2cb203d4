"""``core.flatten_conv3d``"""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import Convolution, Editor, Program, float_weight, require, shape
from et_passkit.passes.axis_steps import reshaped
from et_passkit.passes.legalising import Legalising, require_plain_floats


class FlattenConv3D(Legalising[Convolution]):
    """The planes that a 3-D kernel spans become channels of a 2-D one.

    conv3d(x, w)  ->  conv2d(cat([x[:, :, k:] for k in depth of w], 1), with a plane a batch)

    Traits:
        wide: Its kernel or its stride exceeds 1 on the last axis.
        dilated_depth: It is dilated on the first axis.
        depthwise: Each output channel reads one input channel.
    """

    anchors = ("convolution",)
    verb = "flattened"

    def match(self, node: Node, program: Program) -> Convolution | None:
        conv = Convolution.at(node)
        if conv is None or conv.transposed or len(conv.kernel) != 3:
            return None
        has = {
            "wide": max(conv.kernel[2], conv.stride[2]) > 1,
            "dilated_depth": conv.dilation[0] > 1,
            "depthwise": conv.is_depthwise,
        }
        return conv if self.is_wanted(has) else None

    def check(self, conv: Convolution, program: Program) -> None:
        require_plain_floats(conv.input, program)
        require(conv.padding is not None, "its padding differs between two sides")
        float_weight(conv.weight, program)

    def replace(self, conv: Convolution, edit: Editor) -> None:
        planes = float_weight(conv.weight, edit.program).unbind(2)
        # Joined planes would part the channels of a group, so there the results are added.
        parts = [torch.cat(planes, 1)] if conv.groups == 1 else planes
        weights = [edit.constant(part, "plane", [conv.weight]) for part in parts]
        edit.substitute(conv.node, edit.emit(_by_planes, conv.input, weights, conv.bias, conv))


def _by_planes(x: Tensor, weights: list[Tensor], bias: Tensor | None, conv: Convolution) -> Tensor:
    assert conv.padding is not None
    batch, channels, depth, *plane = shape(conv.node)
    stride, dilation, padding = conv.stride[0], conv.dilation[0], conv.padding[0]
    if padding:
        x = functional.pad(x, (0, 0, 0, 0, padding, padding))
    starts = range(0, conv.kernel[0] * dilation, dilation)
    taps = [torch.ops.aten.slice(x, 2, k, k + (depth - 1) * stride + 1, stride) for k in starts]
    if len(weights) < len(taps):
        taps = [torch.cat(taps, 1)]
    settings = conv.stride[1:], conv.padding[1:], conv.dilation[1:], conv.groups
    sums = [
        functional.conv2d(reshaped(tap, -1, tap.shape[1], *tap.shape[3:]), weight, own, *settings)
        for tap, weight, own in zip(taps, weights, [bias, *[None] * len(taps)], strict=False)
    ]
    y = functools.reduce(torch.add, sums)
    return reshaped(y, batch, channels, depth, *plane)
