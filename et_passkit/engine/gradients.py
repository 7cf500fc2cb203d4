"""What a rewrite must keep for a graph that is still to be trained.

A captured graph does not say whether it will be, so every ATen graph is treated as if it were.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch.fx import Node

from et_passkit.engine.ops import is_tensor, operand, spelling, value
from et_passkit.engine.program import Program

SOURCES = "et_passkit_sources"
"""Until its pass ends, a new weight has the names of those that it was computed from here."""


def is_detach(node: Node) -> bool:
    """Whether a node cuts a float tensor off from autograd."""
    return spelling(node) in ("detach", "detach_") and value(node).is_floating_point()


def stops_gradient(node: Node, program: Program) -> bool:
    """Whether a node is a detach that a gradient could pass if it were gone."""
    if not is_detach(node):
        return False
    return not program.is_constant(node) or bool(trained_weights([operand(node)], program))


def trained_weights(nodes: Iterable[Node | None], program: Program) -> list[Node]:
    """The weights that require a gradient, and would get one through some constant nodes."""
    found, pending = [], list(filter(None, nodes))
    seen = set(pending)
    while pending:
        node = pending.pop()
        if program.state_name(node) is not None:
            found += [node] if is_tensor(node) and program.stored(node).requires_grad else []
        elif not is_detach(node):
            pending += (sources := [n for n in node.all_input_nodes if n not in seen])
            seen.update(sources)
    return found


def settle_new_weights(added: Sequence[Node], program: Program, lost_trained: bool) -> None:
    """Finish the weights that a pass has added.

    One whose sources were not stated trains if the pass has dropped a weight that did. Equal
    weights from the same trained sources are made one again, so that a shared layer stays shared.
    """
    first_of: dict[tuple[str, ...], list[Node]] = {}
    for node in added:
        weight, sources = program.stored(node), node.meta.pop(SOURCES)
        if sources is None:
            weight.requires_grad_(lost_trained and weight.is_floating_point())
        elif sources:
            earlier = first_of.setdefault(sources, [])
            if twin := next((n for n in earlier if _is_twin(n, node, program)), None):
                node.replace_all_uses_with(twin)
            else:
                earlier.append(node)


def _is_twin(one: Node, other: Node, program: Program) -> bool:
    """Equal values may be a coincidence, as with the zeros of two halves of one bias."""
    weights = program.stored(one), program.stored(other)
    return weights[0].equal(weights[1]) and weights[0].unique().numel() > 1
