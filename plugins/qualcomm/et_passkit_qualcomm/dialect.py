"""How to run the graphs that ExecuTorch's own QNN passes make, for specs that ship such a pass."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine import op_name

_PARAMETERS = ("scale", "zero_point", "quant_min", "quant_max", "dtype")


def kernel(node: Node, args: Any, kwargs: Any) -> Any:
    """For ``PassSpec.kernel``: a tensor with ``quant_attrs`` is rounded as they say, once made."""
    if op_name(node) in ("quantize", "dequantize"):
        return NotImplemented
    inputs = (source for source in node.all_input_nodes if source.op == "placeholder")
    if not any(map(_attributes, (node, *inputs))):
        return NotImplemented
    # No kernel runs for an input, so its readers round it.
    args = [_read(source, item) for source, item in zip(node.args, args, strict=True)]
    call: Any = node.target
    return _rounded(node, call(*args, **kwargs))


def _read(source: Any, item: Any) -> Any:
    if isinstance(source, list | tuple):
        return [_read(*pair) for pair in zip(source, item, strict=True)]
    is_input = isinstance(source, Node) and source.op == "placeholder"
    return _rounded(source, item) if is_input else item


def _attributes(node: Node) -> list[Any] | None:
    found = node.meta.get("quant_attrs", {})
    return [found[key] for key in _PARAMETERS] if found.keys() >= set(_PARAMETERS) else None


def _rounded(node: Node, item: Any) -> Any:
    attributes = _attributes(node)
    if attributes is None or not (isinstance(item, torch.Tensor) and item.is_floating_point()):
        return item
    ops = torch.ops.quantized_decomposed
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(item, *attributes), *attributes)
