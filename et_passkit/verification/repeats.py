"""Find the blocks of a deep model that repeat an earlier one, and were changed as that was.

They differ only in their weights. So the example goes through all blocks, and the other probes go
around the repeats.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field

from torch.fx import Node

from et_passkit.engine import aliasing
from et_passkit.engine.comparison import Difference, literals
from et_passkit.engine.ops import is_tensor, op_name, shape, value
from et_passkit.engine.program import Program
from et_passkit.engine.sizes import example_size, same_shape

_WEIGHTED = ("convolution", "linear", "addmm", "mm")
# Of the repeats. Below all three, a model is quick to run whole.
_FEWEST_WEIGHTS, _FEWEST_RESULTS, _FEWEST_NODES = 2**24, 2**26, 1000


@dataclass(frozen=True)
class Shortcut:
    """The nodes of both programs that are left out. The last of a run stands for its input."""

    nodes: dict[Node, Node | None] = field(default_factory=dict)
    blocks: int = 0


def shortcut_of(difference: Difference) -> Shortcut:
    before, after, pairs = difference.before, difference.after, difference.pairs
    if len(before.modules()) > 1 or len(after.modules()) > 1:
        return Shortcut()
    (old_trunk, old_cuts), (new_trunk, new_cuts) = _trunk(before), _trunk(after)
    cuts = [(pairs[new], new) for new in new_cuts if pairs.get(new) in old_cuts]
    kept, seen = {*pairs, *pairs.values()}, set[Hashable]()
    left_out: dict[Node, Node | None] = {}
    blocks = 0
    for starts, ends in itertools.pairwise(cuts):
        sides = [
            trunk[found[start] + 1 : found[end] + 1]
            for trunk, found, start, end in zip(
                (old_trunk, new_trunk), (old_cuts, new_cuts), starts, ends, strict=True
            )
        ]
        form = tuple(tuple(_form(node, kept) for node in side) for side in sides)
        if form in seen and all(sides) and _are_alike(starts[0], ends[0]):
            left_out |= dict.fromkeys(itertools.chain(*sides))
            left_out |= {e: left_out.get(s) or s for s, e in zip(starts, ends, strict=True)}
            blocks += any(op_name(node) in _WEIGHTED for node in sides[0])
        seen.add(form)
    needed = set(left_out.values())
    for program in (before, after):
        for node in reversed(program.graph.nodes):  # The weights' dequantizes, for one.
            is_idle = (
                node.users and node not in needed and all(user in left_out for user in node.users)
            )
            if is_idle and node.op == "call_function" and not aliasing.written(node):
                left_out.setdefault(node)
    own = [node for node in left_out if node.graph is before.graph]
    stored = {n for node in own for n in node.all_input_nodes if before.state_name(n)}
    is_worthwhile = (
        _values_in(stored) >= _FEWEST_WEIGHTS
        or _values_in(own) >= _FEWEST_RESULTS
        or len(own) >= _FEWEST_NODES
    )
    return Shortcut(left_out, blocks) if is_worthwhile else Shortcut()


def _values_in(nodes: Iterable[Node]) -> int:
    return sum(math.prod(map(example_size, shape(node))) for node in nodes if is_tensor(node))


def _trunk(program: Program) -> tuple[list[Node], dict[Node, int]]:
    """What follows from a layer, and with their places, the nodes that alone carry that on."""
    trunk, cuts, awaited = dict[Node, None](), dict[Node, int](), set[Node]()
    returned = set(program.user_outputs())
    for node in program.graph.nodes:
        is_layer = op_name(node) in _WEIGHTED and not program.is_constant(node)
        if node.op == "output" or not (is_layer or any(n in trunk for n in node.all_input_nodes)):
            continue
        trunk[node] = None
        if not (awaited := awaited - {node}) and is_tensor(node):
            cuts[node] = len(trunk) - 1
        awaited |= {user for user in node.users if user.op != "output" or node in returned}
    return list(trunk), cuts


def _form(node: Node, kept: Container[Node]) -> Hashable:
    def described(source: Node) -> Hashable:
        return is_tensor(source) and (value(source).dtype, str(value(source).shape))

    return node.target, literals(node, described), node in kept


def _are_alike(first: Node, second: Node) -> bool:
    return value(first).dtype == value(second).dtype and same_shape(shape(first), shape(second))
