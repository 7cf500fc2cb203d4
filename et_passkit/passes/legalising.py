"""What the passes share that restate a layer which a chip refuses or gets wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.fx import Node

from et_passkit.contracts.spec import canonical_names
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    is_static,
    is_tensor,
    require,
    shape,
    users,
    value,
)
from et_passkit.engine.aliasing import bases

Match = TypeVar("Match")


@dataclass(frozen=True)
class Legalising(Rewrite[Match]):
    """A rewrite for the layers that a plugin describes by their traits.

    Attributes:
        when: Descriptions such as ``"average padded !1d"``. One fits a layer that has each trait
            named, and none of those behind a ``!``. The empty description fits every layer.
    """

    when: Sequence[str] = ("",)

    verb = "restated"

    def is_wanted(self, has: Mapping[str, object]) -> bool:
        return any(
            all(bool(has.get(word.removeprefix("!"))) != word.startswith("!") for word in words)
            for words in map(str.split, canonical_names(self.when))
        )


def require_plain_floats(node: Node, program: Program) -> None:
    """Refuse a value from which no layer with fixed weights can be built."""
    require(is_static(*shape(node)), "its sizes are dynamic")
    require(value(node).is_floating_point(), "it is not of floats")
    require(value(node).numel(), "it is empty")
    require(not program.in_branch(node), "a branch cannot own weights")


def require_values_alone(node: Node) -> None:
    """For an operator that may give indices after its values."""
    are_values = is_tensor(node) or all(u.args[1] == 0 or not u.users for u in users(node))
    require(are_values, "its indices are used")


def substitute_results(edit: Editor, node: Node, results: Sequence[Node]) -> None:
    """Put ``results`` in the place of an operator's first results. The others must be unused."""
    # Where nothing was left to compute, a result is a view of an operand. The operator's was not.
    operands = set(bases(*node.all_input_nodes))
    results = [r if operands.isdisjoint(bases(r)) else edit.emit(torch.clone, r) for r in results]
    if is_tensor(node):
        edit.substitute(node, results[0])
        return
    items = [(item, item.args[1]) for item in users(node)]
    # All are built first, because the last substitution takes the anchor away.
    twins = {
        i: edit.strided_like(results[k], i) for i, k in items if i.users and isinstance(k, int)
    }
    for item, _ in items:
        edit.replace(item, twins[item]) if item in twins else edit.erase(item)
    for unused in (node, *results):
        edit.erase(unused)
