"""Groups of nodes that one replacement stands for. `Editor.substitute` puts it in their place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.fx import Node, map_arg

from et_passkit.engine.ops import op_name, users, value
from et_passkit.engine.program import Program
from et_passkit.engine.refusals import require
from et_passkit.engine.sizes import Binding, evaluate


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


def evaluated(
    nodes: Iterable[Node], known: Mapping[Node, Any], binding: Binding
) -> dict[Node, Any]:
    """Run some nodes in order, on the ``known`` values, with these values of dynamic sizes."""
    found = dict(known)
    for node in nodes:
        if op_name(node) == "sym_size":
            found[node] = evaluate(value(node), binding)
        elif node not in known:
            args, kwargs = map_arg((node.args, node.kwargs), found.__getitem__)
            found[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return found
