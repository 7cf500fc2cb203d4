"""``qualcomm.guard_clamp``"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, op_name, operand, require, value

Limits = tuple[Node, float, float]
CLAMPS = ("clamp", "clamp_min", "clamp_max", "hardtanh", "relu6")


class GuardClamp(Rewrite[Limits]):
    """HTP leaves a clamp to the saturation of its result, whose range always reaches to zero.

    clamp(x, 0.5, 2)  ->  maximum(clamp(x, 0, 2), 0.5)
    """

    anchors = CLAMPS
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Limits | None:
        low, high = limits_of(node) or (0, 0)
        return (node, low, high) if 0 < low <= high or low <= high < 0 else None

    def check(self, limits: Limits, program: Program) -> None:
        require(not program.is_written(operand(limits[0])), "its input is changed in place")

    def replace(self, limits: Limits, edit: Editor) -> None:
        node, low, high = limits
        nearest = torch.tensor([low if low > 0 else high], dtype=value(node).dtype)
        nearest = nearest.reshape([1] * value(node).dim())

        def clamped(x: Tensor) -> Tensor:
            if low > 0:
                return (x if high == math.inf else x.clamp(0, high)).maximum(nearest)
            return (x if low == -math.inf else x.clamp(low, 0)).minimum(nearest)

        edit.substitute(node, edit.emit(clamped, operand(node)))


def limits_of(node: Node) -> tuple[float, float] | None:
    """Of a clamp of floats between two numbers."""
    is_clamp = op_name(node) in CLAMPS and len(node.all_input_nodes) == 1
    if not (is_clamp and value(node).is_floating_point()):
        return None
    if op_name(node) == "relu6":
        return 0, 6
    given = {name[:3]: limit for name, limit in arguments(node).items() if limit is not None}
    return given.get("min", -math.inf), given.get("max", math.inf)
