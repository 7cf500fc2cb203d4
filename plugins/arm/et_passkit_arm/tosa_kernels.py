"""The operators of the backend's TOSA dialect, which has only shape functions, in PyTorch.

Images are channels-last. Integer products are summed in float64, which holds them exactly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from et_passkit_arm.storage import channels_first, channels_last


def _padded(x: Tensor, pad: Sequence[int], fill: float = 0) -> Tensor:
    """``pad`` holds both sides of each of the last axes, the outermost first."""
    sides = [side for axis in reversed(range(0, len(pad), 2)) for side in pad[axis : axis + 2]]
    return functional.pad(x, sides, value=fill)


def _conv(x: Tensor, weight: Tensor, bias: Any, stride: Any, pad: Any, dilation: Any) -> Tensor:
    x, weight = _padded(channels_first(x), pad), channels_first(weight)
    convolve = functional.conv2d if x.dim() == 4 else functional.conv3d
    return (
        channels_last(convolve(x, weight, None, stride, 0, dilation, x.shape[1] // weight.shape[1]))
        + bias
    )


def _depthwise_conv(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return _conv(x, weight.flatten(2).permute(2, 0, 1)[..., None], *rest)


def _transpose_conv(x: Tensor, weight: Tensor, bias: Any, out_pad: Any, stride: Any) -> Tensor:
    full = functional.conv_transpose2d(channels_first(x), weight.permute(3, 0, 1, 2), None, stride)
    return channels_last(_padded(full, out_pad)) + bias


def _max_pool(x: Tensor, kernel: Any, stride: Any, pad: Any) -> Tensor:
    padded = _padded(channels_first(x).double(), pad, -torch.inf)
    return channels_last(functional.max_pool2d(padded, kernel, stride))


def _avg_pool(
    x: Tensor, zero_in: Any, zero_out: Any, kernel: Any, stride: Any, pad: Any, accumulator: Any
) -> Tensor:
    centred = channels_first(x).double() - zero_in
    sums, counts = (
        functional.avg_pool2d(_padded(image, pad), kernel, stride)
        for image in (centred, torch.ones_like(centred))
    )
    return channels_last(sums / counts) + zero_out


def _rescale(
    x: Tensor, dtype: Any, scale: Any, zero_in: int, zero_out: int, **signs: bool
) -> Tensor:
    if any(signs.values()):
        raise NotImplementedError("unsigned values")
    scaled = (x.double() - zero_in) * torch.tensor(scale, dtype=torch.float64)
    return (scaled + 0.5).floor() + zero_out


def _table(x: Tensor, table: Tensor) -> Tensor:
    if x.dtype == torch.int8:
        return table[x.long() + 128]
    index, fraction = (x.long() >> 7) + 256, x.long() & 127
    return table[index].long() * (128 - fraction) + table[index + 1].long() * fraction


def _slice(x: Tensor, start: Sequence[int], size: Sequence[int]) -> Tensor:
    return x[tuple(slice(first, first + count) for first, count in zip(start, size, strict=True))]


def _multiply(x: Tensor, y: Tensor, shift: int = 0) -> Tensor:
    return x * y if x.is_floating_point() else (x.long() * y.long() + (1 << shift >> 1)) >> shift


def _shift_right(x: Tensor, count: Tensor, round: bool = False) -> Tensor:
    return (x.long() + round * (1 << count.long() >> 1)) >> count


PRODUCTS: dict[str, Callable[..., Tensor]] = {
    "CONV2D": _conv,
    "CONV3D": _conv,
    "DEPTHWISE_CONV2D": _depthwise_conv,
    "TRANSPOSE_CONV2D": _transpose_conv,
    "MATMUL": torch.matmul,
}
"""These take their first two operands as float64, less their zero points."""

_AS_IN_TORCH = (
    "ABS ADD BITWISE_AND BITWISE_NOT BITWISE_OR BITWISE_XOR CEIL CLAMP COS ERF EXP FLOOR GREATER "
    "GREATER_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM POW "
    "RECIPROCAL RESHAPE RSQRT SIGMOID SIN SUB TANH TILE"
)
OTHERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _AS_IN_TORCH.split()},
    "ARGMAX": torch.argmax,
    "ARITHMETIC_RIGHT_SHIFT": _shift_right,
    "AVG_POOL2D": _avg_pool,
    "CAST": lambda x, dtype: x,
    "CONCAT": lambda parts, axis: torch.cat(parts, axis),
    "CONST_SHAPE": list,
    "EQUAL": torch.eq,
    "GATHER": lambda rows, index: rows.take_along_dim(index.long()[..., None], 1),
    "IDENTITY": torch.clone,
    "MAX_POOL2D": _max_pool,
    "MUL": _multiply,
    "PAD": lambda x, padding, value: _padded(x, padding, value),
    "REDUCE_ALL": lambda x, axis: x.all(axis, keepdim=True),
    "REDUCE_ANY": lambda x, axis: x.any(axis, keepdim=True),
    "REDUCE_MAX": lambda x, axis: x.amax(axis, keepdim=True),
    "REDUCE_MIN": lambda x, axis: x.amin(axis, keepdim=True),
    "REDUCE_SUM": lambda x, axis: x.sum(axis, keepdim=True),
    "RESCALE": _rescale,
    "REVERSE": lambda x, axis: x.flip(axis),
    "SELECT": torch.where,
    "SLICE": _slice,
    "TABLE": _table,
    "TRANSPOSE": torch.permute,
}
"""Their results still have to be rounded and clamped to the node's type."""
