"""``xnnpack.merge_transposes``"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from et_passkit.builtin.xnnpack.floats import is_plain_float
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    only_user,
    op_name,
    operand,
    permutation_of,
    same_size,
    shape,
    value,
)
from et_passkit.engine.sizes import expression

_MOST_AXES = 6  # XNNPACK's limit.


class Run(NamedTuple):
    """Values of the source that lie at even steps. Both figures may be symbolic."""

    size: Any
    stride: Any


@dataclass(frozen=True)
class Movement:
    """``result`` is ``source``, viewed with ``sizes``, permuted by ``order`` and viewed again."""

    source: Node
    result: Node
    sizes: list[int]
    order: list[int]


class MergeTransposes(Rewrite[Movement]):
    """Each transpose is a pass over memory, and XNNPACK merges none across a view.

    x.permute(0, 2, 1, 3).view(1, 9, -1, 64).permute(0, 2, 1, 3)  ->  one permute, between views
    """

    anchors = ("view", "permute")
    verb = "merged"

    def match(self, node: Node, program: Program) -> Movement | None:
        if not _moves(node) or ((user := only_user(node)) and _moves(user)):
            return None
        chain = [node]
        while only_user(source := operand(chain[0])) and _moves(source):
            chain.insert(0, source)
        transposes = sum(op_name(step) == "permute" for step in chain)
        if not transposes or (runs := _followed(source, chain)) is None:
            return None
        stored = sorted(runs, key=lambda run: sum(_divides(run.stride, r.stride) for r in runs))
        sizes, order = _inferring(run.size for run in stored), list(map(stored.index, runs))
        is_taken = len(runs) <= _MOST_AXES and sizes.count(-1) < 2
        is_fewer = transposes > (len(runs) > 1) and _inferring(_sizes(node)).count(-1) < 2
        return Movement(source, node, sizes, order) if is_taken and is_fewer else None

    def replace(self, found: Movement, edit: Editor) -> None:
        moved = found.source
        if len(found.order) > 1:
            moved = edit.permute(edit.reshape(moved, found.sizes), found.order)
        edit.replace(found.result, edit.reshape(moved, _inferring(_sizes(found.result))))


def _moves(node: Node) -> bool:
    if op_name(node) not in ("view", "permute") or not is_plain_float(node):
        return False
    is_empty = any(same_size(size, 0) for size in shape(node))
    return value(node).is_contiguous() and bool(shape(node)) and not is_empty


def _followed(source: Node, chain: list[Node]) -> list[Run] | None:
    """The source's values in the order of the chain's result. None if a view cuts across runs."""
    runs = [Run(sympy.prod(_sizes(source)), sympy.S.One)]
    for step in chain:
        if order := permutation_of(step):
            if (axes := _by_axis(runs, _sizes(operand(step)))) is None:
                return None
            runs = _joined(run for axis in order for run in axes[axis])
    return runs


def _by_axis(runs: list[Run], sizes: list[Any]) -> list[list[Run]] | None:
    left, axes = runs[::-1], [list[Run]() for _ in sizes]
    for axis, size in zip(axes, sizes, strict=True):
        while size != 1:
            if not left:
                return None
            if not _divides((run := left.pop()).size, size):
                if not _divides(size, run.size):
                    return None
                left.append(inner := Run(run.size / size, run.stride))
                run = Run(size, inner.size * inner.stride)
            axis.append(run)
            size /= run.size
    return axes


def _joined(runs: Iterable[Run]) -> list[Run]:
    found: list[Run] = []
    for run in runs:
        follows = found and found[-1].stride == run.size * run.stride
        found.append(Run(found.pop().size * run.size, run.stride) if follows else run)
    return found


def _sizes(node: Node) -> list[Any]:
    return [sympy.sympify(expression(size)) for size in shape(node)]


def _divides(part: Any, whole: Any) -> bool:
    return bool(sympy.denom(whole / part) == 1)


def _inferring(sizes: Iterable[Any]) -> list[int]:
    return [int(size) if size.is_Integer else -1 for size in sizes]
