"""How to run the graphs that ExecuTorch's own QNN passes make, for specs that ship such a pass."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine import op_name

_LIMITS = ("quant_min", "quant_max", "dtype")
_PER_TENSOR, _PER_CHANNEL = ("scale", "zero_point"), ("scales", "zero_points", "axis")
_OPS = torch.ops.quantized_decomposed


def kernel(node: Node, args: Any, kwargs: Any) -> Any:
    """For ``PassSpec.kernel``: a tensor with ``quant_attrs`` is rounded as they say, once made."""
    if node.meta.get("qnn_permute"):
        raise NotImplementedError("only QNN's builders apply the layout that this permute starts")
    if op_name(node) == "dequantize" and args[0].is_floating_point():
        return args[0]  # It marks an output of the delegate, whose floats stand for codes here.
    if op_name(node) in ("quantize", "dequantize"):
        return NotImplemented
    if not any(source.meta.get("quant_attrs") for source in (node, *node.all_input_nodes)):
        return NotImplemented
    args = [_read(source, item) for source, item in zip(node.args, args, strict=True)]
    call: Any = node.target
    return _rounded(node, call(*args, **kwargs))


def _read(source: Any, item: Any) -> Any:
    if isinstance(source, list | tuple):
        return [_read(*pair) for pair in zip(source, item, strict=True)]
    if not (isinstance(source, Node) and isinstance(item, torch.Tensor)):
        return item
    if item.is_floating_point():  # No kernel runs for an input, so its readers round it.
        return _rounded(source, item) if source.op == "placeholder" else item
    if per_channel := _attributes(source, _PER_CHANNEL):
        return _OPS.dequantize_per_channel(item, *per_channel[:-1], item.dtype)
    per_tensor = _attributes(source, _PER_TENSOR)
    return _OPS.dequantize_per_tensor(item, *per_tensor[:-1], item.dtype) if per_tensor else item


def _attributes(node: Node, keys: tuple[str, ...]) -> list[Any] | None:
    found, keys = node.meta.get("quant_attrs") or {}, (*keys, *_LIMITS)
    return [found[key] for key in keys] if found.keys() >= set(keys) else None


def _rounded(node: Node, item: Any) -> Any:
    attributes = _attributes(node, _PER_TENSOR)
    if attributes is None or not (isinstance(item, torch.Tensor) and item.is_floating_point()):
        return item
    return _OPS.dequantize_per_tensor(_OPS.quantize_per_tensor(item, *attributes), *attributes)
