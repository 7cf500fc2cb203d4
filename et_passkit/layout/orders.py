"""Storage orders, and when two of them give the same sequence of bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from et_passkit.engine.sizes import expression

Order = tuple[int, ...]
"""Axes from outermost to innermost: ``(0, 2, 3, 1)`` is channels-last."""
CHANNELS_LAST: Order = (0, 2, 3, 1)


def logical(rank: int) -> Order:
    return tuple(range(rank))


def without(order: Order, axes: Sequence[int]) -> Order:
    """The order of what is left when some axes are removed."""
    kept = [axis for axis in order if axis not in axes]
    return tuple(sorted(kept).index(axis) for axis in kept)


def same_bytes(
    shape: Sequence[Any], order: Order, other_shape: Sequence[Any], other_order: Order
) -> bool:
    """Whether a tensor and a reshape of it, each stored in its order, are the same bytes."""
    first, second = _runs(shape, order), _runs(other_shape, other_order)
    return first == second or (len(first) <= 1 and len(second) <= 1)


def order_with_same_bytes(
    shape: Sequence[Any], order: Order, other_shape: Sequence[Any]
) -> Order | None:
    """An order in which a reshape of a stored tensor is the same bytes, if there is one."""
    axes = _axes(other_shape)
    found = [axis for axis, (_, size) in enumerate(axes) if size == 1]
    starting_at = {stride: axis for axis, (stride, size) in enumerate(axes) if size != 1}
    inner_first: list[int] = []
    for stride, size in reversed(_runs(shape, order)):
        end = stride * size
        while stride != end:
            if stride not in starting_at:
                return None
            inner_first.append(starting_at.pop(stride))
            stride *= axes[inner_first[-1]][1]
    return None if starting_at else (*found, *reversed(inner_first))


def _axes(shape: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The row-major (stride, size) of each axis."""
    axes, stride = [], 1
    for size in reversed(shape):
        size = size if isinstance(size, int) else expression(size)
        axes.append((stride, size))
        stride = stride * size
    return axes[::-1]


def _runs(shape: Sequence[Any], order: Order) -> list[tuple[Any, Any]]:
    """How storage walks the row-major positions, with axes merged wherever they can be."""
    axes = _axes(shape)
    runs: list[tuple[Any, Any]] = []
    for stride, size in (axes[axis] for axis in order if axes[axis][1] != 1):
        if runs and runs[-1][0] == stride * size:
            size = size * runs.pop()[1]
        runs.append((stride, size))
    return runs
