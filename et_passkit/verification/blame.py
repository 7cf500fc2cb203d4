"""Trace a wrong result back to the first node that differs."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from et_passkit.engine.provenance import locate
from et_passkit.verification.change import Change
from et_passkit.verification.evaluator import Semantics
from et_passkit.verification.interpreter import node_values
from et_passkit.verification.samples import Sample
from et_passkit.verification.tolerance import plain_allowance, violation


def first_difference(
    change: Change, semantics: Semantics, sample: Sample, wrong: Node
) -> tuple[Node, str]:
    """The earliest node on a path of differing values that ends at ``wrong``, and by how much."""
    difference = change.difference
    old, new = (
        node_values(program, semantics, sample) for program in (difference.before, difference.after)
    )
    stand_ins: dict[Any, list[Node]] = {}
    for node in difference.removed():
        stand_ins.setdefault(_origin(node), []).append(node)

    def deviation(node: Node) -> str | None:
        """None if the node has no counterpart, and "" if it agrees with one."""
        paired = difference.pairs.get(node)
        twins = [paired] if paired else stand_ins.get(_origin(node), [])
        pairs = [(old[twin], new[node]) for twin in twins if twin in old and node in new]
        found = [
            violation(a, b, 0 if change.is_exact else plain_allowance(a))
            for a, b in pairs
            if (a.shape, a.dtype) == (b.shape, b.dtype)
        ]
        return None if not found else str(found[-1]) if all(found) else ""

    first, amount = wrong, deviation(wrong) or ""
    pending, seen = [wrong], {wrong}
    while pending:
        for source in pending.pop().all_input_nodes:
            if source not in seen and (found := deviation(source)) != "":
                seen.add(source)
                pending.append(source)
                if found and source < first:
                    first, amount = source, found
    return first, amount


def _origin(node: Node) -> Any:
    """A replacement inherits this from what it replaced."""
    return node.meta.get("debug_handle") or locate(node)
