"""``arm.guard_joined_relu``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import (
    MOVEMENTS,
    Editor,
    Program,
    QuantParams,
    Rewrite,
    arguments,
    only_user,
    op_name,
    operand,
    output_qparams,
    users,
)

_JOINS = ("cat", "pad", "maximum", "minimum", "where", "index_put")
_KEEPING_THE_SCALE = MOVEMENTS | {"quantize", "dequantize", "max_pool2d_with_indices"}


class GuardJoinedRelu(Rewrite[tuple[Node, QuantParams]]):
    """The backend fuses a layer's ReLU into the limits of its scale. A `cat` may widen that scale.

        q(relu6(conv(x)))  ->  q(clamp(dq(q(conv(x))), 0, 6)), with one scale and the same codes

    The ReLU would be lost, or left to the CPU.
    """

    anchors = ("relu", "hardtanh")
    verb = "guarded"

    def match(self, node: Node, program: Program) -> tuple[Node, QuantParams] | None:
        layer, grid = operand(node), output_qparams(node)
        is_layer = op_name(layer) in ("convolution", "linear", "addmm")
        if not (is_layer and grid and only_user(layer) is node):
            return None
        low, high = _limits(node)
        least, most = (
            (end - grid.zero_point) * grid.scale for end in (grid.quant_min, grid.quant_max)
        )
        is_wider = least < low - grid.scale / 2 or (
            high is not None and most > high + grid.scale / 2
        )
        # A symmetric scale is wider by itself, and the backend gets that right.
        is_shared = grid.dtype == torch.int8 and grid.zero_point != 0
        return (node, grid) if is_wider and (is_shared or _is_joined(node)) else None

    def replace(self, match: tuple[Node, QuantParams], edit: Editor) -> None:
        node, grid = match
        rounded = edit.requantize(operand(node), grid)
        edit.replace(node, edit.call(torch.ops.aten.clamp.default, rounded, *_limits(node)))


def _limits(node: Node) -> tuple[float, float | None]:
    return arguments(node).get("min_val", 0.0), arguments(node).get("max_val")


def _is_joined(node: Node) -> bool:
    later = [user for user in users(node) if op_name(user) in (*_JOINS, *_KEEPING_THE_SCALE)]
    return any(op_name(user) in _JOINS or _is_joined(user) for user in later)
