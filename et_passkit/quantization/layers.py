"""Which layer of the user's model a node belongs to, at any stage of a lowering."""

from __future__ import annotations

from torch.fx import Node

from et_passkit.engine.ops import op_name
from et_passkit.engine.provenance import locate, module_call
from et_passkit.reporting.records import Location

Layer = tuple[Location | None, str]
"""A line of the model, and the path of the module that runs it. Passes keep both."""


def is_quantize(node: Node) -> bool:
    return op_name(node).rpartition(".")[2] in ("quantize", "quantize_affine")


def is_dequantize(node: Node) -> bool:
    return op_name(node).rpartition(".")[2] in ("dequantize", "dequantize_affine")


def is_qdq(node: Node) -> bool:
    return is_quantize(node) or is_dequantize(node)


def nearest_located(node: Node) -> Node:
    """Weights, inputs and some nodes that a vendor makes have no line. They go with their user."""
    found = node
    while not _is_located(found):
        if not found.users:
            return node
        found = min(found.users)
    return found


def layer_of(node: Node) -> Layer:
    located = nearest_located(node)
    return locate(located), module_call(located)[1]


def spelled(layer: Layer) -> tuple[str, str]:
    """Without the folder of the model's file, which differs from one machine to the next."""
    location, module = layer
    return module, str(location or "")


def _is_located(node: Node) -> bool:
    computes = node.op == "call_function" and not is_qdq(node)
    return computes and bool(locate(node) and node.meta.get("nn_module_stack"))
