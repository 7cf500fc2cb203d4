"""``xnnpack.respell_floats``"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.builtin.xnnpack.passes.floats import is_live_float
from et_passkit.builtin.xnnpack.passes.runs import view_sizes
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    is_static,
    is_tensor,
    normalize_axis,
    op_name,
    operand,
    same_shape,
    shape,
    value,
)
from et_passkit.passes.legalising import substitute_results

Spelling = Callable[[Tensor], Any]
Speller = Callable[[Node, dict[str, Any]], Spelling | None]
_MOST_PARTS = 16


def _with_number(function: Callable[[Tensor, Any], Tensor]) -> Speller:
    def speller(node: Node, args: dict[str, Any]) -> Spelling | None:
        is_plain = args.get("alpha", 1) == 1 and not args.get("rounding_mode")
        is_number = isinstance(args["other"], int | float)
        return (lambda x: function(x, float(args["other"]))) if is_plain and is_number else None

    return speller


def _select(node: Node, args: dict[str, Any]) -> Spelling | None:
    if not (_is_fixed(node) and shape(node)):
        return None
    index = args["index"] % shape(operand(node))[args["dim"]]
    return lambda x: x.narrow(args["dim"], index, 1).reshape(shape(node))


def _split(node: Node, args: dict[str, Any]) -> Spelling | None:
    sizes = args.get("split_sizes")
    if not (_is_fixed(node) and sizes and all(sizes) and 1 < len(sizes) <= _MOST_PARTS):
        return None
    spans = list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))
    return lambda x: tuple(x.narrow(args["dim"], start, size) for start, size in spans)


def _expand(node: Node, args: dict[str, Any]) -> Spelling | None:
    old, new = shape(operand(node)), shape(node)
    if not _is_fixed(node) or same_shape(old, new) or 0 in new:
        return None
    grown = [
        size // before for before, size in zip((1,) * (len(new) - len(old)) + old, new, strict=True)
    ]
    return lambda x: x * torch.ones(grown)


def _as_strided(node: Node, args: dict[str, Any]) -> Spelling | None:
    """An adaptive pool ends with one that changes nothing."""
    source = value(operand(node))
    if not (_is_fixed(node) and same_shape(source.shape, shape(node))) or args["storage_offset"]:
        return None
    strides = zip(shape(node), source.stride(), args["stride"], strict=True)
    is_same = all(size == 1 or old == new for size, old, new in strides)
    return (lambda x: x.view(view_sizes(node))) if is_same else None


def _softmax(node: Node, args: dict[str, Any]) -> Spelling | None:
    rank = len(shape(node))
    axis = normalize_axis(args["dim"], rank)
    return None if axis == rank - 1 else lambda x: x.movedim(axis, -1).softmax(-1).movedim(-1, axis)


def _average_pool(node: Node, args: dict[str, Any]) -> Spelling | None:
    counts_zeros = args["count_include_pad"] and any(args["padding"])
    if not counts_zeros or args["ceil_mode"] or args["divisor_override"] or len(shape(node)) != 4:
        return None
    down, across = (list(args["padding"]) * 2)[:2]
    window = args["kernel_size"], args["stride"] or args["kernel_size"]
    return lambda x: functional.avg_pool2d(functional.pad(x, (across, across, down, down)), *window)


def _is_fixed(node: Node) -> bool:
    return len(node.all_input_nodes) == 1 and is_static(*shape(operand(node)))


_SPELLERS: dict[str, Speller] = {
    **{name: _with_number(getattr(operator, name)) for name in ("add", "sub", "mul")},
    "div": _with_number(operator.truediv),
    "reciprocal": lambda node, args: lambda x: torch.tensor(1.0) / x,
    "select": _select,
    "split": _split,
    "expand": _expand,
    "as_strided": _as_strided,
    "softmax": _softmax,
    "avg_pool2d": _average_pool,
}


class RespellFloats(Rewrite[tuple[Node, Spelling]]):
    """Small operators that would cut the delegate, in terms of those that XNNPACK has.

    x * 0.5, reciprocal(x)  ->  x * tensor(0.5), tensor(1.0) / x
    select, split           ->  slices
    expand(x)               ->  x * ones
    softmax(x, 1)           ->  the softmax of the last axis, between transposes
    a pool that counts its padding  ->  a pad, and a pool
    """

    anchors = tuple(_SPELLERS)
    verb = "respelled"

    def match(self, node: Node, program: Program) -> tuple[Node, Spelling] | None:
        if not (node.args and is_tensor(node.args[0]) and is_live_float(node, program)):
            return None
        spelling = _SPELLERS[op_name(node)](node, arguments(node))
        return (node, spelling) if spelling else None

    def replace(self, found: tuple[Node, Spelling], edit: Editor) -> None:
        node, spelling = found
        results = edit.emit(spelling, operand(node))
        substitute_results(edit, node, [results] if is_tensor(node) else results)
