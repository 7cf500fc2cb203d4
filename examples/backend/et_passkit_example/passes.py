"""What the NPU wants of a graph."""

import functools
from collections.abc import Mapping
from typing import Any

from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    only_user,
    op_name,
    operand,
    require,
)
from et_passkit.layout import CHANNELS_LAST, AssignLayout, LayoutRules, Pins, stored_meaning


def bounds(node: Node) -> tuple[float, float | None] | None:
    """The range that an activation clamps to."""
    if op_name(node) == "hardtanh":
        return arguments(node)["min_val"], arguments(node)["max_val"]
    return (0, None) if op_name(node) == "relu" else None


class FuseActivation(Rewrite[Node]):
    """relu(conv(x))  ->  conv[activation=(0, None)](x)"""

    anchors = ("relu", "hardtanh")
    verb = "fused"

    def match(self, node: Node, program: Program) -> Node | None:
        return node if op_name(operand(node)) == "convolution" else None

    def check(self, activation: Node, program: Program) -> None:
        require(only_user(operand(activation)), "the convolution has other users")
        require("activation" not in operand(activation).meta, "the convolution has an activation")

    def replace(self, activation: Node, edit: Editor) -> None:
        edit.annotate(operand(activation), "activation", bounds(activation))
        edit.replace(activation, operand(activation))


def activated(node: Node, operands: Mapping[Node, Any], value: Any) -> Any:
    return value.clamp(*node.meta["activation"]) if "activation" in node.meta else value


def _pins(node: Node) -> Pins | None:
    is_convolution = op_name(node) == "convolution"
    return dict.fromkeys(("input", "weight", "output"), CHANNELS_LAST) if is_convolution else None


RULES = LayoutRules("example_order", preferred={4: CHANNELS_LAST}, pins=_pins)
assign_layout = functools.partial(AssignLayout, RULES)
stored = functools.partial(stored_meaning, RULES)
