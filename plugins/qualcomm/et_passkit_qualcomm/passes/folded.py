"""Notice a graph on which the backend's own edge passes have already run."""

from __future__ import annotations

from torch.fx import Node

from et_passkit.engine import require


def require_unfolded(node: Node) -> None:
    """They move q/dq into ``meta``. Such a graph looks float, and new nodes would run as floats."""
    require("quant_attrs" not in node.meta, "the backend has already folded its quantization")
