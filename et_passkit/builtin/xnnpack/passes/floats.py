"""The nodes that may be respelled after quantization, so that they stay in XNNPACK's delegate."""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import (
    Convolution,
    Program,
    is_tensor,
    op_name,
    operand,
    same_size,
    shape,
    users,
    value,
)
from et_passkit.engine.quantization import qparams_of


def is_float(node: Node) -> bool:
    """Whether it reads row-major float32."""
    source = operand(node)
    if not is_tensor(source) or value(source).dtype != torch.float32 or not shape(source):
        return False
    return bool(value(source).is_contiguous())


def is_plain_float(node: Node) -> bool:
    """Whether, besides, no fixed scale stands on either side of it."""
    results = [node] if is_tensor(node) else users(node)
    neighbours = [operand(node), *(user for result in results for user in users(result))]
    return is_float(node) and not any(map(qparams_of, neighbours))


def is_live_float(node: Node, program: Program) -> bool:
    """Whether it computes floats on each call, where a replacement may own weights."""
    if not is_float(node) or program.in_branch(node) or program.is_constant(node):
        return False
    return not any(same_size(size, 0) for size in shape(operand(node)))


def is_float_layer(conv: Convolution, program: Program) -> bool:
    is_stored = op_name(conv.weight) != "dequantize" and program.is_constant(conv.weight)
    return is_stored and is_live_float(conv.node, program)


def is_part_of_linear(node: Node) -> bool:
    """``to_edge`` writes a linear layer as a transpose and a product, which XNNPACK rejoins."""
    _, source = (node.meta.get("source_fn_stack") or [("", None)])[-1]
    _, function = node.meta.get("torch_fn") or ("", "")
    return source in (torch.nn.Linear, functional.linear) or function.endswith(".linear")
