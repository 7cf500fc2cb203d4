"""``arm.transpose_outputs``"""

from __future__ import annotations

import torch
from torch.fx import Node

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
from et_passkit_arm.storage import (
    FEW_CHANNELS,
    channel_axis,
    channels_last,
    reinterpret,
    require_plain,
)

aten = torch.ops.aten
_RUN = 16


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
        require_plain(node)
        return node if 1 < shape(node)[1] <= FEW_CHANNELS else None

    def check(self, image: Node, program: Program) -> None:
        require(shape(image)[3] % _RUN == 0, f"its width is no multiple of {_RUN}")
        require(not program.mutated, "it may be the new value of some state")

    def replace(self, image: Node, edit: Editor) -> None:
        output = edit.program.graph.output_node()
        edit = edit.before(output)
        _, channels, height, width = shape(image)
        runs = reinterpret(edit, image, height, width // _RUN)
        one_hot = torch.eye(_RUN * channels)[..., None, None]
        planes = [
            edit.call(aten.conv2d.default, runs, edit.constant(one_hot[k::channels], "plane"))
            for k in range(channels)
        ]
        stacked = channels_last(edit, edit.call(aten.cat.default, planes, 2))
        result = edit.strided_like(edit.reshape(stacked, shape(image)), image)
        output.replace_input_with(image, result)
