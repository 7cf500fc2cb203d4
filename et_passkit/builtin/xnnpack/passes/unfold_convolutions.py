"""``xnnpack.unfold_convolutions``"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.builtin.xnnpack.passes.floats import is_float_layer
from et_passkit.builtin.xnnpack.passes.picks import sliced
from et_passkit.builtin.xnnpack.passes.storage import TO_FIRST, TO_LAST
from et_passkit.engine import (
    Convolution,
    Editor,
    Program,
    Rewrite,
    float_weight,
    is_static,
    require,
    shape,
    value,
)

# The input is copied once for each tap. Only a wide layer earns that back.
_MOST_TAPS, _MOST_COPIED = 8, 1 << 22
_FEWEST_INPUTS, _FEWEST_OUTPUTS, _FEWEST_FROM_PATCHES = 32, 256, 32
_LONG_RUN = 8


class UnfoldConvolutions(Rewrite[Convolution]):
    """With AVX2 and on recent Arm cores, XNNPACK has a better kernel for linear layers.

    conv1d(x, w)               ->  linear(cat(the signal, once for each tap), w)
    conv2d(x, w, stride=size)  ->  linear(the patches of x, w)
    """

    anchors = ("convolution",)
    verb = "unfolded"

    def match(self, node: Node, program: Program) -> Convolution | None:
        conv = Convolution.at(node)
        if not conv or conv.transposed or conv.groups > 1 or {*conv.kernel} == {1}:
            return None
        is_tiling = conv.kernel == conv.stride and (conv.padding, conv.dilation) == ((0, 0), (1, 1))
        outputs, inputs, taps, *_ = shape(conv.weight)
        is_signal = len(conv.kernel) == 1 and taps <= _MOST_TAPS and inputs >= _FEWEST_INPUTS
        is_wanted = (is_tiling and outputs >= _FEWEST_FROM_PATCHES) or (
            is_signal and outputs >= _FEWEST_OUTPUTS
        )
        return conv if is_wanted and is_float_layer(conv, program) else None

    def check(self, conv: Convolution, program: Program) -> None:
        require(is_static(*shape(conv.input)), "its sizes are dynamic")
        weight = float_weight(conv.weight, program)
        copied = value(conv.node).numel() // len(weight) * weight[0].numel()
        require(copied <= _MOST_COPIED, f"it would copy {copied:,} values")

    def replace(self, conv: Convolution, edit: Editor) -> None:
        is_signal, weight = len(conv.kernel) == 1, float_weight(conv.weight, edit.program)
        rows = edit.emit(_windows if is_signal else _patches, conv, conv.input)
        stored = edit.constant(
            (weight if _is_planar(conv) else weight.movedim(1, -1)).flatten(1),
            "weight",
            [conv.weight],
        )
        y = edit.call(torch.ops.aten.linear.default, rows, stored, conv.bias)
        edit.substitute(conv.node, edit.permute(y, (0, 2, 1) if is_signal else TO_FIRST))


def _windows(conv: Convolution, x: Tensor) -> Tensor:
    assert conv.padding is not None
    (stride,), (dilation,), (padding,) = conv.stride, conv.dilation, conv.padding
    rows = functional.pad(x.mT, (0, 0, padding, padding)) if padding else x.mT
    span = (shape(conv.node)[2] - 1) * stride + 1
    starts = range(0, conv.kernel[0] * dilation, dilation)
    return torch.cat([rows[:, start : start + span : stride] for start in starts], 2)


def _patches(conv: Convolution, x: Tensor) -> Tensor:
    (batch, _, rows, columns), (height, width) = shape(conv.node), conv.kernel
    x = sliced(3, range(columns * width), sliced(2, range(rows * height), x))
    if _is_planar(conv):
        tiles = x.reshape(batch, -1, rows, height, columns, width).permute(0, 2, 4, 1, 3, 5)
    else:
        tiles = x.permute(TO_LAST).reshape(batch * rows, height, columns, -1).transpose(1, 2)
    return tiles.reshape(batch, rows, columns, -1)


def _is_planar(conv: Convolution) -> bool:
    """A transpose is quick if it moves long runs: of a patch's row, or else of channels."""
    return len(conv.kernel) == 2 and conv.kernel[1] >= max(shape(conv.input)[1], _LONG_RUN)
