"""The nodes that may be respelled after quantization, so that they stay in XNNPACK's delegate."""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import is_tensor, operand, shape, users, value
from et_passkit.engine.quantization import qparams_of


def is_plain_float(node: Node) -> bool:
    """Whether it reads row-major float32, and no fixed scale stands on either side of it."""
    source = operand(node)
    if not is_tensor(source) or value(source).dtype != torch.float32 or not shape(source):
        return False
    results = [node] if is_tensor(node) else users(node)
    neighbours = [source, *(user for result in results for user in users(result))]
    return value(source).is_contiguous() and not any(map(qparams_of, neighbours))
