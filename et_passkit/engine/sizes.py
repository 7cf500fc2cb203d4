"""Sizes and strides that may be symbolic. Nothing here adds a guard to the program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

Binding = Mapping[sympy.Symbol, int]


def same_size(first: Any, second: Any) -> bool:
    """Whether two sizes are equal for every input."""
    return statically_known_true(first == second)


def same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two shapes are equal for every input."""
    return len(first) == len(second) and all(map(same_size, first, second))


def expression(size: Any) -> sympy.Expr:
    symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.expr if symbolic else sympy.sympify(size)


def is_static(*sizes: Any) -> bool:
    """Whether no size is dynamic."""
    return all(isinstance(size, int) or expression(size).is_number for size in sizes)


def settled(sizes: Sequence[Any]) -> tuple[Any, ...]:
    """With an int for each symbol that a guard has since fixed. A tracer cannot follow those."""
    return tuple(s if isinstance(s, int) or not is_static(s) else int(expression(s)) for s in sizes)


def example_size(size: Any) -> int:
    """The size in the example that was exported, with 2 for each symbol that depends on data."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    known = size.node.expr.xreplace(size.node.shape_env.backed_var_to_val)
    return int(known.xreplace(dict.fromkeys(known.free_symbols, 2)))


def evaluate(size: Any, binding: Binding) -> int | None:
    """A size under given values of its symbols, or None if one is missing."""
    if isinstance(size, int):
        return size
    result = sympy.sympify(expression(size).xreplace(binding))
    return int(result) if result.is_number else None


def dim_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Axes from outermost to innermost, as ExecuTorch derives them from strides."""
    strides = [example_size(stride) for stride in tensor.stride()]
    return tuple(sorted(range(tensor.dim()), key=lambda axis: -strides[axis]))


def plain_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Row-major, unless only channels-last describes the tensor. The runtime has no other."""
    rows = tuple(range(tensor.dim()))
    last = (0, *rows[2:], 1) if tensor.dim() in (4, 5) else rows

    def long(order: tuple[int, ...]) -> list[int]:
        return [axis for axis in order if not same_size(tensor.shape[axis], 1)]

    return last if long(rows) != long(dim_order(tensor)) == long(last) else rows


def has_plain_strides(tensor: torch.Tensor) -> bool:
    """Whether ExecuTorch reads the `plain_order` from them. An axis of one may mislead it."""
    return dim_order(tensor) == plain_order(tensor)


def same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors of one shape lie in memory the same way, for torch and the runtime."""
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return dim_order(first) == dim_order(second) and all(
        same_size(size, 1) or same_size(one, other) for size, one, other in strides
    )
