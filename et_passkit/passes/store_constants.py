"""``core.store_constants``"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node, map_arg

from et_passkit.engine import (
    MOVEMENTS,
    Editor,
    Program,
    aliasing,
    is_pointwise,
    is_static,
    is_tensor,
    op_name,
    operand,
    require,
    shape,
    users,
    value,
)
from et_passkit.engine.ops import is_random
from et_passkit.passes.legalising import Legalising

_FROM_A_SHAPE = frozenset("full_like ones_like zeros_like new_full new_ones new_zeros".split())
_FACTORIES = _FROM_A_SHAPE | {"full", "ones", "zeros", "arange", "linspace", "eye"}
_ARRANGING = MOVEMENTS | set("expand repeat meshgrid to tril triu fill zero copy".split())
_LOOKUPS = ("embedding", "index", "index_select")
_MOST_ELEMENTS = 1 << 22  # The program grows by this many values.


class StoreConstants(Legalising[list[Node]]):
    """What the graph builds from numbers alone becomes a weight.

        cat([x, linspace(-1, 1, w).expand(1, 1, h, w)], 1)  ->  cat([x, weight], 1)

    A quantizer may leave such a value without a scale. Worse, it puts a copy behind each slice, so
    that an assignment to part of a mask, or of a weight's clone, no longer reaches it.

    Traits:
        integers: A value on the way is int64.
        assigned: A part of it is written in place.
    """

    anchors = _FACTORIES | {"clone"}
    verb = "stored"

    def match(self, node: Node, program: Program) -> list[Node] | None:
        if op_name(node) == "clone" and not _reads_a_weight(node, program):
            return None
        region = _region(node, program)
        has = {
            "integers": any(is_tensor(n) and value(n).dtype == torch.int64 for n in region),
            "assigned": any(map(aliasing.written, region)),
        }
        return region if _reads(region) and self.is_wanted(has) else None

    def check(self, region: list[Node], program: Program) -> None:
        require(not program.in_branch(region[0]), "a branch cannot own weights")
        largest = max(value(node).numel() for node in region if is_tensor(node))
        require(largest <= _MOST_ELEMENTS, f"it has {largest:,} values")

    def replace(self, region: list[Node], edit: Editor) -> None:
        values: dict[Node, Any] = {}
        weights = [operand(node) for node in region if _reads_a_weight(node, edit.program)]

        def read(source: Node) -> Any:
            if source in values:
                return values[source]
            if source in weights:
                return edit.program.constant(source)
            return torch.empty(tuple(map(int, shape(source))), dtype=value(source).dtype)

        # In the graph's order, so that each reader gets what has been assigned before it.
        reads, stored, members = _reads(region), dict[Node, Node](), set(region)
        for node in sorted([*region, *reads]):
            if node in members:
                args, kwargs = map_arg((node.args, node.kwargs), read)
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
                stored = {} if aliasing.written(node) else stored
            for old in reads.get(node, ()):
                if old not in stored:
                    here = edit.before(node)
                    weight = here.constant(values[old].clone(), "values", weights)
                    stored[old] = here.strided_like(weight, old)
                node.replace_input_with(old, stored[old])
        is_still_read = not all(members.issuperset(users(node)) for node in region)
        for node in reversed(region):
            if not (is_still_read and aliasing.written(node)):
                edit.erase(node)


def _region(start: Node, program: Program) -> list[Node]:
    """The connected nodes whose values, in every call, follow from numbers alone."""
    known: dict[Node, bool] = {}
    found, pending = set[Node](), [start]
    while pending:
        node = pending.pop()
        if node not in found and _is_literal(node, program, known):
            found.add(node)
            pending += [*users(node), *node.all_input_nodes]
    while True:
        # What is assigned anything else is unknown, and so is all that follows from it.
        spoiled = {
            node
            for node in found
            if not found.issuperset(aliasing.writes_to(aliasing.views(*aliasing.bases(node))))
            or any(known.get(source) and source not in found for source in node.all_input_nodes)
        }
        if not spoiled:
            return sorted(found)
        found -= spoiled


def _is_literal(node: Node, program: Program, known: dict[Node, bool]) -> bool:
    if node not in known:
        name = op_name(node)
        reads_a_weight = _reads_a_weight(node, program)
        is_known = name in _FACTORIES or name in _ARRANGING or is_pointwise(node) or reads_a_weight
        known[node] = (
            is_known
            and not is_random(node)
            and (not is_tensor(node) or is_static(*shape(node)))
            and all(
                (name in _FROM_A_SHAPE and is_tensor(source) and is_static(*shape(source)))
                or _is_literal(source, program, known)
                for source in node.all_input_nodes[reads_a_weight:]
            )
        )
    return known[node]


def _reads_a_weight(node: Node, program: Program) -> bool:
    """To look positions up, or to assign to a copy, as Swin v2 zeroes the bias of its keys."""
    name = op_name(node)
    is_wanted = name in _LOOKUPS or (name == "clone" and program.is_written(node))
    return is_wanted and program.constant(operand(node)) is not None


def _reads(region: list[Node]) -> dict[Node, list[Node]]:
    """The floats that each later operator takes. What is returned must stay a fresh tensor."""
    found: dict[Node, list[Node]] = {}
    members = set(region)
    for node in region:
        if is_tensor(node) and value(node).is_floating_point():
            for reader in users(node):
                if reader not in members and reader.op != "output":
                    found.setdefault(reader, []).append(node)
    return found
