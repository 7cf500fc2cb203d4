"""Groups of nodes that one replacement stands for. `Editor.substitute` puts it in their place."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Node

from et_passkit.engine.ops import users
from et_passkit.engine.program import Program
from et_passkit.engine.refusals import require


def nodes_between(source: Node, result: Node, program: Program) -> list[Node]:
    """The nodes that compute ``result`` from ``source`` and constants, in graph order."""
    found, pending = {result}, [result]
    while pending:
        unseen = (n for n in pending.pop().all_input_nodes if n is not source and n not in found)
        variables = [node for node in unseen if not program.is_constant(node)]
        found.update(variables)
        pending += variables
    return sorted(found)


def require_private(region: Sequence[Node]) -> None:
    """Refuse unless the last node of a region is the only one that the rest of the graph uses."""
    inside = set(region)
    for node in region[:-1]:
        require(inside.issuperset(users(node)), f"the value of {node.name} is also used elsewhere")
