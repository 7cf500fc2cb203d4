"""``arm.transpose_inputs``"""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import (
    Convolution,
    Editor,
    Program,
    Rewrite,
    is_pointwise,
    is_tensor,
    op_name,
    require,
    shape,
    users,
    value,
)
from et_passkit_arm.planning.limits import CHANNELS_PER_STEP, FEW_CHANNELS
from et_passkit_arm.storage import channels_first, reinterpret, require_static_float32

_RUN = CHANNELS_PER_STEP  # A run becomes the one-hot convolution's input channels.


class TransposeInputs(Rewrite[Convolution]):
    """The NPU transposes an image of few channels pixel by pixel. Its multipliers do it faster.

        conv(image)  ->  conv(one_hot_conv(image as planes of 8-pixel runs))

    The one-hot kernel reads a run from each plane and writes those pixels interleaved.
    """

    anchors = ("convolution",)
    verb = "given a transposed input"

    def match(self, node: Node, program: Program) -> Convolution | None:
        conv = Convolution.at(node)
        if conv is None or len(conv.kernel) != 2 or not _is_planar_input(conv.input, program):
            return None
        require_static_float32(conv.input)
        return conv if 1 < shape(conv.input)[1] <= FEW_CHANNELS else None

    def check(self, conv: Convolution, program: Program) -> None:
        _, _, height, width = shape(conv.input)
        require(height * width % _RUN == 0, f"its pixels are no multiple of {_RUN}")
        require(len(users(conv.input)) == 1, "the image is also used elsewhere")

    def replace(self, conv: Convolution, edit: Editor) -> None:
        weight = edit.constant(one_hot_kernel(shape(conv.input)[1]), "interleave", sources=())
        conv.replace(edit, input=edit.emit(_interleaved, conv.input, weight))


def one_hot_kernel(planes: int) -> torch.Tensor:
    return torch.eye(_RUN * planes).view(-1, _RUN, planes, 1)


def _interleaved(image: torch.Tensor, one_hot: torch.Tensor) -> torch.Tensor:
    batch, channels, height, width = image.shape
    planes = channels_first(image.reshape(batch, channels, -1, _RUN))
    return reinterpret(functional.conv2d(planes, one_hot), height, width)


def _is_planar_input(node: Node, program: Program) -> bool:
    """Whether a value is an input that arrives plane by plane, perhaps normalised on the way."""
    while is_pointwise(node) or op_name(node) == "to":
        sources = [n for n in node.all_input_nodes if is_tensor(n) and not program.is_constant(n)]
        if len(sources) != 1:
            return False
        (node,) = sources
    return node in program.user_inputs() and value(node).is_contiguous()
