"""Follow a tensor's values through views and transposes, to find one transpose for them all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from et_passkit.engine import only_user, operand, shape
from et_passkit.engine.sizes import expression

_MOST_AXES = 6  # XNNPACK's limit.


class Transpose(NamedTuple):
    """The values are viewed with ``sizes``, which may be symbolic, and permuted by ``order``."""

    sizes: list[Any]
    order: Sequence[int]


@dataclass(frozen=True)
class Merged:
    """Likewise, with as few axes as can be, and -1 for a dynamic size."""

    sizes: list[int]
    order: list[int]

    @property
    def moves_values(self) -> bool:
        return len(self.order) > 1


class _Run(NamedTuple):
    """Values of the source that lie at even steps. Both figures may be symbolic."""

    size: Any
    stride: Any


def merged(transposes: Sequence[Transpose]) -> Merged | None:
    """None if a view cuts across runs of values, or XNNPACK would not take the result."""
    runs = [_Run(sympy.prod(transposes[0].sizes), sympy.S.One)]
    for sizes, order in transposes:
        if (axes := _by_axis(runs, sizes)) is None:
            return None
        runs = _joined(run for axis in order for run in axes[axis])
    stored = sorted(runs, key=lambda run: sum(_divides(run.stride, r.stride) for r in runs))
    found = Merged(_inferring(run.size for run in stored), list(map(stored.index, runs)))
    return found if len(runs) <= _MOST_AXES and found.sizes.count(-1) < 2 else None


def sizes_of(node: Node) -> list[Any]:
    return [sympy.sympify(expression(size)) for size in shape(node)]


def view_sizes(node: Node) -> list[int]:
    """With -1 for each dynamic size. A view may have one of those."""
    return _inferring(sizes_of(node))


def _by_axis(runs: list[_Run], sizes: list[Any]) -> list[list[_Run]] | None:
    left, axes = runs[::-1], [list[_Run]() for _ in sizes]
    for axis, size in zip(axes, sizes, strict=True):
        while size != 1:
            if not left:
                return None
            if not _divides((run := left.pop()).size, size):
                if not _divides(size, run.size):
                    return None
                left.append(inner := _Run(run.size / size, run.stride))
                run = _Run(size, inner.size * inner.stride)
            axis.append(run)
            size /= run.size
    return axes


def _joined(runs: Iterable[_Run]) -> list[_Run]:
    found: list[_Run] = []
    for run in runs:
        follows = found and found[-1].stride == run.size * run.stride
        found.append(_Run(found.pop().size * run.size, run.stride) if follows else run)
    return found


def _divides(part: Any, whole: Any) -> bool:
    return bool(sympy.denom(whole / part) == 1)


def _inferring(sizes: Iterable[Any]) -> list[int]:
    return [int(size) if size.is_Integer else -1 for size in sizes]


def chain_to(node: Node, moves: Callable[[Node], bool]) -> list[Node]:
    """The movements that end at a node, each read by the next alone. Empty if they go on."""
    if not moves(node) or ((user := only_user(node)) and moves(user)):
        return []
    chain = [node]
    while only_user(source := operand(chain[0])) and moves(source):
        chain.insert(0, source)
    return chain
