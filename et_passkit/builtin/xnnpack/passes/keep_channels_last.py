"""``xnnpack.keep_channels_last``"""

from __future__ import annotations

from torch.fx import Node

from et_passkit.builtin.xnnpack.passes.floats import is_plain_float
from et_passkit.builtin.xnnpack.passes.runs import view_sizes
from et_passkit.builtin.xnnpack.passes.storage import may_be_channels_last
from et_passkit.engine import Editor, Program, Rewrite, is_tensor, shape
from et_passkit.engine.quantization import qparams_of


class KeepChannelsLast(Rewrite[tuple[Node, Node]]):
    """The backend transposes an image there and back to meet a weight, or a tensor of lower rank.

    image * weight  ->  image * weight.view(1, -1, 1, 1), which it will transpose instead
    """

    anchors = ("add", "sub", "mul", "div", "maximum", "minimum")
    verb = "kept"

    def match(self, node: Node, program: Program) -> tuple[Node, Node] | None:
        operands = list(filter(is_tensor, node.all_input_nodes))
        if len(operands) != 2 or len(shape(node)) != 4 or any(map(qparams_of, operands)):
            return None
        for image, other in (operands, operands[::-1]):
            is_stuck = len(shape(other)) < 4 or program.state_name(other) is not None
            is_viewable = view_sizes(other).count(-1) < 2
            if is_stuck and is_viewable and may_be_channels_last(image, ending_at=["permute"]):
                return (node, other) if is_plain_float(node) or not shape(operands[0]) else None
        return None

    def replace(self, found: tuple[Node, Node], edit: Editor) -> None:
        node, other = found
        sizes = [1] * (4 - len(shape(other))) + view_sizes(other)
        node.replace_input_with(other, edit.reshape(other, sizes))
