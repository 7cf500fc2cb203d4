"""``arm.transpose_outputs``"""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    is_tensor,
    only_user,
    require,
    shape,
    value,
)
from et_passkit_arm.planning.limits import BRICK_DEPTH, FEW_CHANNELS
from et_passkit_arm.storage import channel_axis, channels_last, reinterpret, require_static_float32

_RUN = BRICK_DEPTH  # A run becomes each one-hot convolution's output channels.


class TransposeOutputs(Rewrite[Node]):
    """The mirror image of ``arm.transpose_inputs``, for a result with few channels.

        return image  ->  return cat([one_hot_conv(image as 16-pixel runs, c) for c in channels])

    Each one-hot kernel picks one channel from a run of pixels, and so writes one plane.
    """

    anchors = "convolution clone add mul relu clamp hardtanh sigmoid tanh".split()
    verb = "transposed"

    def match(self, node: Node, program: Program) -> Node | None:
        user = only_user(node)
        if user is None or user is not program.graph.output_node() or not is_tensor(node):
            return None
        if len(shape(node)) != 4 or not value(node).is_contiguous() or channel_axis(node) != 1:
            return None
        require_static_float32(node)
        return node if 1 < shape(node)[1] <= FEW_CHANNELS else None

    def check(self, image: Node, program: Program) -> None:
        require(shape(image)[3] % _RUN == 0, f"its width is no multiple of {_RUN}")
        require(not program.mutated, "it may be the new value of some state")

    def replace(self, image: Node, edit: Editor) -> None:
        output = edit.program.graph.output_node()
        edit = edit.before(output)
        channels = shape(image)[1]
        one_hot = torch.eye(_RUN * channels)[..., None, None]
        kernels = [
            edit.constant(one_hot[k::channels], "plane", sources=()) for k in range(channels)
        ]
        output.replace_input_with(
            image, edit.strided_like(edit.emit(_planar, image, kernels), image)
        )


def _planar(image: torch.Tensor, kernels: list[torch.Tensor]) -> torch.Tensor:
    runs = reinterpret(image, image.shape[2], image.shape[3] // _RUN)
    planes = torch.cat([functional.conv2d(runs, kernel) for kernel in kernels], 2)
    return channels_last(planes).reshape(image.shape)
