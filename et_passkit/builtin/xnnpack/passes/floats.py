"""The nodes that may be respelled after quantization, so that they stay in XNNPACK's delegate."""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import Program, is_tensor, operand, same_size, shape, users, value
from et_passkit.engine.quantization import qparams_of


def is_plain_float(node: Node) -> bool:
    """Whether it reads row-major float32, and no fixed scale stands on either side of it."""
    source = operand(node)
    if not is_tensor(source) or value(source).dtype != torch.float32 or not shape(source):
        return False
    results = [node] if is_tensor(node) else users(node)
    neighbours = [source, *(user for result in results for user in users(result))]
    return value(source).is_contiguous() and not any(map(qparams_of, neighbours))


def is_live_float(node: Node, program: Program) -> bool:
    """Whether it is plain, computed on each call, and where a replacement may own weights."""
    if not is_plain_float(node) or program.in_branch(node) or program.is_constant(node):
        return False
    return not any(same_size(size, 0) for size in shape(operand(node)))


def is_part_of_linear(node: Node) -> bool:
    """``to_edge`` writes a linear layer as a transpose and a product, which XNNPACK rejoins."""
    _, source = (node.meta.get("source_fn_stack") or [("", None)])[-1]
    _, function = node.meta.get("torch_fn") or ("", "")
    return source in (torch.nn.Linear, functional.linear) or function.endswith(".linear")
