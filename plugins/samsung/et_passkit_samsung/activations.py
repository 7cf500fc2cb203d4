"""Every spelling of "keep the values between two bounds", and the two that ENN fuses."""

from __future__ import annotations

import math

from torch.fx import Node

from et_passkit.engine import arguments, op_name, value

Bounds = tuple[float | None, float | None]

RECTIFIERS = ("relu", "relu6", "hardtanh")
"""What Samsung's quantizer and preprocess take for an activation."""
CLAMPS = ("clamp", "clamp_min")
FUSED: dict[str, Bounds] = {"RELU": (0, None), "RELU6": (0, 6)}
"""The values of ``meta["activation"]``."""


def bounds(node: Node) -> Bounds | None:
    """None unless the node is an activation of floats with literal bounds."""
    name, args = op_name(node), arguments(node)
    if name not in RECTIFIERS + CLAMPS or not value(args["input"]).is_floating_point():
        return None
    if name in ("relu", "relu6"):
        return FUSED[name.upper()]
    low, high = args.get("min_val", args.get("min")), args.get("max_val", args.get("max"))
    if isinstance(low, Node) or isinstance(high, Node):
        return None
    return low, None if high == math.inf else high


def fused_kind(node: Node) -> str | None:
    """The key in `FUSED` for an activation that a convolution can apply."""
    return next((kind for kind, limits in FUSED.items() if limits == bounds(node)), None)
