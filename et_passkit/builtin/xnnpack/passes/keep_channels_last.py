"""``xnnpack.keep_channels_last``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.builtin.xnnpack.passes.runs import view_sizes
from et_passkit.builtin.xnnpack.passes.storage import may_be_channels_last
from et_passkit.engine import Editor, Program, Rewrite, is_tensor, shape, value
from et_passkit.engine.quantization import qparams_of


class KeepChannelsLast(Rewrite[tuple[Node, Node]]):
    """The backend transposes an image there and back to meet a tensor of lower rank.

    image * 0.5  ->  image * tensor(0.5).view(1, 1, 1, 1), which it will transpose instead
    """

    anchors = ("add", "sub", "mul", "div", "maximum", "minimum")
    verb = "kept"

    def match(self, node: Node, program: Program) -> tuple[Node, Node] | None:
        operands = list(filter(is_tensor, node.all_input_nodes))
        if len(operands) != 2 or len(shape(node)) != 4 or any(map(qparams_of, operands)):
            return None
        other, image = sorted(operands, key=lambda source: len(shape(source)))
        is_viewable = len(shape(other)) < 4 and view_sizes(other).count(-1) < 2
        is_image = value(image).dtype == torch.float32 and may_be_channels_last(image, ["permute"])
        return (node, other) if is_viewable and is_image else None

    def replace(self, found: tuple[Node, Node], edit: Editor) -> None:
        node, other = found
        sizes = [1] * (4 - len(shape(other))) + view_sizes(other)
        node.replace_input_with(other, edit.reshape(other, sizes))
