"""Find out by running them whether a cache's indices and its mask follow from one position.

No spelling is listed: the few nodes that compute them are run at every position of the cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine import (
    Program,
    aliasing,
    arguments,
    is_static,
    is_tensor,
    op_name,
    same_size,
    shape,
    value,
)
from et_passkit.engine.ops import is_random
from et_passkit.engine.regions import evaluated
from et_passkit.engine.sizes import evaluate, example_size, expression
from et_passkit.engine.values import limits_of
from et_passkit.passes.caches import HIDDEN, CacheWrite, Mask

_MOST_NODES = 96  # Several times what transformers' masks take.
_MOST_MASKED = 2**22  # Values, in one trial.


@dataclass(frozen=True)
class Formula:
    """How a call computes one node from its sizes, from constants and from one integer.

    Attributes:
        position: The input or the buffer whose first value is that integer, if there is one.
    """

    program: Program
    nodes: tuple[Node, ...]
    result: Node
    position: Node | None

    @classmethod
    def of(cls, result: Node, program: Program) -> Formula | None:
        found, pending = {result}, [result]
        while pending and len(found) < _MOST_NODES:
            if op_name(node := pending.pop()) != "sym_size":
                writes = aliasing.writes_to(aliasing.views(*aliasing.bases(node)))
                fresh = {*node.all_input_nodes, *(w for w in writes if w < result)} - found
                found |= fresh
                pending += fresh
        if pending or any(map(is_random, found)) or program.is_written(result):
            return None
        leaves = (n for n in found if n.op != "call_function" and not program.is_constant(n))
        free = [leaf for leaf in leaves if not _is_overwritten(leaf, found)]
        if len(free) > 1 or not all(_gives_one_integer(leaf, found) for leaf in free):
            return None
        return cls(program, tuple(sorted(found)), result, next(iter(free), None))

    def at(self, position: int, count: Any, size: int) -> Any:
        """Where the size ``count`` is ``size``. None if it cannot be computed there."""
        binding, known = {} if is_static(count) else {expression(count): size}, dict[Node, Any]()
        try:
            for leaf in (node for node in self.nodes if node.op != "call_function"):
                if self.program.is_constant(leaf):
                    known[leaf] = self.program.stored(leaf)
                else:
                    sizes = [evaluate(own, binding) or example_size(own) for own in shape(leaf)]
                    known[leaf] = torch.full(sizes, position, dtype=value(leaf).dtype)
            with torch.no_grad():
                return evaluated(self.nodes, known, binding)[self.result]
        except (RuntimeError, IndexError, TypeError):
            return None


def consecutive_from(write: CacheWrite, program: Program) -> Formula | None:
    """If the indices count up from the position, also beyond the cache: a ring's would not."""
    formula = Formula.of(write.place, program) if isinstance(write.place, Node) else None
    if formula is None or formula.position is None:
        return None
    outside = (-write.slots - 1, -2, -1, write.slots, 2 * write.slots + 1, 2**20)
    for size in _sizes(write, program):
        for first in (*_some_starts(write, size), write.slots - size + 1, *outside):
            place = formula.at(first, write.count, size)
            wanted = list(range(first, first + size))
            if place is None or write.indices(place, size).tolist() != wanted:
                return None
    return formula


def causal_from(mask: Mask, write: CacheWrite, program: Program) -> Formula | None:
    """If each query sees the slots up to its own, whichever the position.

    Where a negative position is no error, the one query of a call must then get zeros.
    """
    formula = Formula.of(mask.node, program)
    if formula is None or (write.wraps and not same_size(write.count, 1)):
        return None
    least, *others = _sizes(write, program)
    trials = [(least, first) for first in range(write.slots - least + 1)]
    trials += [(size, first) for size in others for first in _some_starts(write, size)]
    trials += [(1, first) for first in (-1, -2, -write.slots) * write.wraps]
    slots = torch.arange(write.slots)
    for size, first in trials:
        found = formula.at(first, write.count, size)
        if found is None or found.numel() != size * write.slots:
            return None
        bias = mask.bias(found).reshape(size, -1)
        hidden = bias.isneginf() if first < 0 else bias <= HIDDEN
        if not torch.where(slots <= torch.arange(size)[:, None] + first, bias == 0, hidden).all():
            return None
    return formula


def _sizes(write: CacheWrite, program: Program) -> list[int]:
    least, most = limits_of(write.count, program)
    least = max(least, 1)
    most = max(min(most or write.slots, write.slots, _MOST_MASKED // write.slots), least)
    return sorted({min(size, most) for size in (least, least + 1, least + 2, most)})


def _some_starts(write: CacheWrite, size: int) -> Iterator[int]:
    last = write.slots - size
    return iter(sorted({min(first, last) for first in (0, 1, 2, last // 2, last)}))


def _is_overwritten(leaf: Node, nodes: set[Node]) -> bool:
    """As transformers sets its counters from the input, before it reads them."""
    first = min(nodes.intersection(leaf.users), default=None)
    if first is None or op_name(first) != "copy" or not is_tensor(leaf):
        return False
    return aliasing.written(first) == [leaf] and arguments(first)["src"] is not leaf


def _gives_one_integer(leaf: Node, nodes: set[Node]) -> bool:
    if not is_tensor(leaf) or value(leaf).dtype not in (torch.int32, torch.int64):
        return False
    if all(same_size(size, 1) for size in shape(leaf)):
        return True
    readers = (user for user in nodes.intersection(leaf.users) if op_name(user) != "sym_size")
    return len(shape(leaf)) == 1 and all(
        op_name(reader) == "select" and arguments(reader)["index"] == 0 for reader in readers
    )
