"""Kernels that give what PyTorch's definitions do, bit for bit, without their large temporaries.

Those widen a weight's codes to 64 bits, and dequantize a whole table to read one row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine.comparison import same_tensor
from et_passkit.engine.internals import copy_on_write, pytree
from et_passkit.engine.ops import op_name, spelling

_CODES = (torch.int8, torch.uint8)
_LARGE = 2**23  # Values. Faulting in the pages for so many takes longer than the product.


def quick_kernel(node: Node, args: Any, kwargs: Any) -> Any:
    kernel = _KERNELS.get(spelling(node))
    return kernel(node.target, *args, **kwargs) if kernel else NotImplemented


class Tables:
    """The latest large weight that was dequantized. Every probe of a decoder reads its head."""

    def __init__(self) -> None:
        self._operands: Sequence[Any] = ()

    def kernel(self, node: Node, args: Any, kwargs: Any) -> Any:
        is_stored = all(source.op != "call_function" for source in node.all_input_nodes)
        is_large = op_name(node) == "dequantize" and args[0].numel() >= _LARGE
        if not (is_large and is_stored) or kwargs:
            return quick_kernel(node, args, kwargs)
        if len(args) != len(self._operands) or not all(map(_is_same, args, self._operands)):
            result = quick_kernel(node, args, kwargs)
            if result is NotImplemented:
                return result
            self._operands, self._result = pytree.tree_map_only(Tensor, copy_on_write, args), result
        return copy_on_write(self._result)


def _is_same(first: Any, second: Any) -> bool:
    return same_tensor(first, second) if isinstance(first, Tensor) else first == second


def _is_symmetric(codes: Tensor, scales: Tensor, zero_points: Tensor | None) -> bool:
    is_usual = codes.dtype in _CODES and scales.dtype == torch.float32 and codes.dim() == 2
    return is_usual and codes.is_contiguous() and (zero_points is None or not zero_points.any())


def _by_channel(call: Any, *args: Any, **kwargs: Any) -> Any:
    codes, scales, zero_points, axis = args[:4]
    if axis or kwargs or not _is_symmetric(codes, scales, zero_points):
        return NotImplemented
    return codes.float().mul_(scales.view(-1, 1))


def _by_group(call: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 8 or args[-1] != torch.float32 or not _is_symmetric(*args[:3]):
        return NotImplemented
    codes, scales = args[:2]
    return codes.float().view(scales.numel(), -1).mul_(scales.reshape(-1, 1)).view_as(codes)


def _rows(call: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 6 or not args[5].numel():
        return NotImplemented
    indices, places = args[5].flatten(), torch.arange(args[5].numel()).view(args[5].shape)
    tables = (None if table is None else table.index_select(0, indices) for table in args[:3])
    return call(*tables, *args[3:5], places, **kwargs)


_KERNELS: dict[str, Callable[..., Any]] = {
    "dequantize_per_channel": _by_channel,
    "dequantize_per_channel_group": _by_group,
    "embedding_byte": _rows,
    "embedding_4bit": _rows,
}
