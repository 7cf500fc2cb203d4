"""What a pass changed, in the terms that choose its probes and its tolerance."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch.fx import Node

from et_passkit.contracts.spec import PassSpec
from et_passkit.engine import aliasing
from et_passkit.engine.comparison import Difference, operands_of
from et_passkit.engine.ops import is_pointwise, is_tensor, op_name, shape, value
from et_passkit.engine.sizes import same_shape
from et_passkit.verification.arithmetic import rounds, same_arithmetic

LAYERS = frozenset({"convolution", "linear", "addmm", "mm", "bmm", "matmul"})
"""Operators whose result is taken to be any tensor at all, like an input."""


@dataclass(frozen=True)
class Border:
    """An operand that an unchanged node reads from elsewhere after the pass."""

    old_user: Node
    old: Node
    new_user: Node
    new: Node


@dataclass(frozen=True)
class Change:
    difference: Difference
    spec: PassSpec

    @functools.cached_property
    def is_exact(self) -> bool:
        """Whether the pass only moved data, so that not one bit may differ."""
        before, after = self.difference.before, self.difference.after
        return self.spec.approximates is None and same_arithmetic(before, after)

    @functools.cached_property
    def removed(self) -> frozenset[Node]:
        return frozenset(_calls(self.difference.removed()))

    @functools.cached_property
    def added(self) -> frozenset[Node]:
        nodes = _calls(self.difference.after.nodes())
        return frozenset(node for node in nodes if node not in self.difference.pairs)

    @functools.cached_property
    def adds_rounding(self) -> bool:
        """Whether the new program computes with floats, or holds weights, that the old did not."""
        new = (node for node in self.difference.after.nodes() if node not in self.difference.pairs)
        return any(node.op in ("placeholder", "get_attr") or rounds(node) for node in new)

    @functools.cached_property
    def borders(self) -> list[Border]:
        """Those at which the two operands are alike in type, and one can stand for the other."""
        after = self.difference.after
        return [
            border
            for border in self._rewired
            if border.new_user.op == "call_function"
            and _are_alike(border.old, border.new)
            # A view of a stand-in would miss a later write to the original.
            and (
                border.new in aliasing.written(border.new_user)
                or border.new not in aliasing.viewed(border.new_user)
                or not after.is_written(border.new, after=border.new_user)
            )
        ]

    @functools.cached_property
    def rewired(self) -> frozenset[Node]:
        """The old nodes whose users, the output included, now read another."""
        return frozenset(border.old for border in self._rewired)

    @functools.cached_property
    def cancels(self) -> bool:
        """Whether it changed a sum of many terms, whose error follows the terms, not the result."""

        def adds_tensors(node: Node) -> bool:
            terms = [n for n in node.all_input_nodes if is_tensor(n) and shape(n)]
            return op_name(node) in ("add", "sub") and len(terms) > 1

        changed = filter(rounds, self.removed | self.added)
        return not all(map(is_pointwise, changed)) or any(map(adds_tensors, self.added))

    @functools.cached_property
    def layers_before(self) -> frozenset[Node]:
        """The nearest layers upstream of all changes, in both programs.

        One whose input a changed node also reads is left out: the pass may rely on their relation.
        """
        pairs, before = self.difference.pairs, self.difference.before
        read = {n for node in self.removed for n in node.all_input_nodes} | self.rewired
        read |= {pairs.get(n, n) for node in self.added for n in node.all_input_nodes}
        read |= {pairs.get(border.new, border.new) for border in self._rewired}
        rewired_users = {border.old_user for border in self._rewired}
        variables = set(before.user_inputs())
        tainted: set[Node] = set()  # Changed, or computed from something that a change reads.
        for node in before.graph.nodes:
            sources = variables.intersection(node.all_input_nodes)
            if sources:
                variables.add(node)
            if node in self.removed or node in rewired_users or sources & (tainted | read):
                tainted.add(node)
        found, pending = set(), [node for node in read & variables if node not in tainted]
        seen = set(pending)
        while pending:
            if op_name(node := pending.pop()) in LAYERS and value(node).is_floating_point():
                found.add(node)
            else:
                pending += (sources := variables.intersection(node.all_input_nodes) - seen)
                seen |= sources
        return frozenset(found | {new for new, old in pairs.items() if old in found})

    @functools.cached_property
    def _rewired(self) -> list[Border]:
        pairs = self.difference.pairs
        found = (
            Border(old_user, old, new_user, new)
            for new_user, old_user in pairs.items()
            for old, new in zip(operands_of(old_user), operands_of(new_user), strict=False)
            if pairs.get(new) is not old
        )
        return list(dict.fromkeys(found))


def _calls(nodes: Iterable[Node]) -> Iterator[Node]:
    return (node for node in nodes if node.op == "call_function")


def _are_alike(old: Node, new: Node) -> bool:
    if not (is_tensor(old) and is_tensor(new)):
        return False
    return value(old).dtype == value(new).dtype and same_shape(shape(old), shape(new))
