"""``core.store_constants``"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node, map_arg

from et_passkit.engine import (
    MOVEMENTS,
    Editor,
    Program,
    is_pointwise,
    is_static,
    is_tensor,
    op_name,
    require,
    shape,
    users,
    value,
)
from et_passkit.engine.ops import is_random
from et_passkit.passes.legalising import Legalising

_FROM_A_SHAPE = frozenset("full_like ones_like zeros_like new_full new_ones new_zeros".split())
_FACTORIES = _FROM_A_SHAPE | {"full", "ones", "zeros", "arange", "linspace", "eye"}
_ARRANGING = MOVEMENTS | {"expand", "expand_as", "repeat", "meshgrid", "to", "tril", "triu"}
_MOST_ELEMENTS = 1 << 22  # The program grows by this many values.


class StoreConstants(Legalising[list[Node]]):
    """A quantizer gives a weight a scale. A plane that the graph computes may be left with none.

    cat([x, linspace(-1, 1, w).expand(1, 1, h, w)], 1)  ->  cat([x, weight], 1)
    """

    anchors = _FACTORIES
    traits = ("integers",)
    verb = "stored"

    def match(self, node: Node, program: Program) -> list[Node] | None:
        """The nodes that are computed from factories alone, and that this one leads to."""
        known: dict[Node, bool] = {}
        if not _is_literal(node, program, known):
            return None
        pending, reached = [node], {node}
        while pending:
            later = {u for u in users(pending.pop()) if _is_literal(u, program, known)} - reached
            pending += later
            reached |= later
        region = sorted(part for part, is_literal in known.items() if is_literal)
        has = {"integers": any(is_tensor(n) and value(n).dtype == torch.int64 for n in region)}
        return region if _results(region) and self.is_wanted(has) else None

    def check(self, region: list[Node], program: Program) -> None:
        require(not program.in_branch(region[0]), "a branch cannot own weights")
        largest = max(value(node).numel() for node in region if is_tensor(node))
        require(largest <= _MOST_ELEMENTS, f"it has {largest:,} values")

    def replace(self, region: list[Node], edit: Editor) -> None:
        values: dict[Node, Any] = {}

        def read(source: Node) -> Any:
            if source in values:
                return values[source]
            return torch.empty(tuple(map(int, shape(source))), dtype=value(source).dtype)

        for node in region:
            args, kwargs = map_arg((node.args, node.kwargs), read)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        stored = {
            old: edit.before(old).constant(values[old].clone(), "values", sources=())
            for old in _results(region)
        }
        twins = {old: edit.before(old).strided_like(new, old) for old, new in stored.items()}
        for old, new in reversed(twins.items()):
            edit.replace(old, new)


def _is_literal(node: Node, program: Program, known: dict[Node, bool]) -> bool:
    if node not in known:
        name = op_name(node)
        is_known = name in _FACTORIES | _ARRANGING or is_pointwise(node)
        known[node] = (
            is_known
            and not is_random(node)
            and (not is_tensor(node) or is_static(*shape(node)))
            and not program.is_written(node, after=next(iter(node.graph.nodes)))
            and all(
                (name in _FROM_A_SHAPE and is_tensor(source) and is_static(*shape(source)))
                or _is_literal(source, program, known)
                for source in node.all_input_nodes
            )
        )
    return known[node]


def _results(region: list[Node]) -> list[Node]:
    """The floats that later operators compute with. What is returned must stay a fresh tensor."""
    found = []
    for node in filter(is_tensor, region):
        readers = [user for user in users(node) if user not in region]
        is_returned = any(user.op == "output" for user in readers)
        if readers and not is_returned and value(node).is_floating_point():
            found.append(node)
    return found
