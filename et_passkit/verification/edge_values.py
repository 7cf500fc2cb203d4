"""The values at which two programs that agree on random inputs are most likely to part."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import is_pointwise, is_tensor, op_name, shape
from et_passkit.engine.program import Program
from et_passkit.engine.sizes import is_static
from et_passkit.verification.change import LAYERS, Change
from et_passkit.verification.samples import widened

POOL_GROWTH = 16
"""About how many values `near_constants` makes of each constant."""
_MOST_CONSTANTS = 12  # With their neighbours, they fit an input of 200 values.
_LARGEST_TABLE = 16  # A constant tensor up to this size may hold thresholds; a larger is weights.
_LOOK_BACK = 3  # Nodes, enough for the 2 and the 1 in (2 * x + 1).abs() >= 3.
_ROUND_VALUES = (0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.0, 2.5)  # Where sign, floor and round step.


def constants_of(change: Change) -> list[float]:
    """The numbers in the changed nodes, then those that make the nodes before them reach these."""
    before, after = change.difference.before, change.difference.after
    own = [n for node in sorted(change.removed, key=str) for n in _numbers(node, before)]
    own += [n for node in sorted(change.added, key=str) for n in _numbers(node, after)]
    nodes, earlier = set(change.removed), []
    for _ in range(_LOOK_BACK):
        sources = {n for node in nodes for n in node.all_input_nodes if n.op == "call_function"}
        nodes = {node for node in sources - change.removed if op_name(node) not in LAYERS}
        earlier += [n for node in sorted(nodes, key=str) for n in _numbers(node, before)]
    found = list(dict.fromkeys(own))[:_MOST_CONSTANTS]
    for other in list(dict.fromkeys(earlier))[:_LOOK_BACK]:
        undone = ((c - other, c + other, c * other, c / (other or 1)) for c in found or [0.0])
        found = [*found, *itertools.chain.from_iterable(undone)]
    return list(dict.fromkeys(found))[: _MOST_CONSTANTS**2]


def near_constants(constants: Sequence[float], turn: int, like: torch.Tensor) -> torch.Tensor:
    """A tensor of the constants, their neighbours and round values. Each turn starts further on."""
    exact = torch.tensor([*constants, *_ROUND_VALUES], dtype=torch.float64)
    exact = torch.stack([exact, -exact, 2 * exact], 1).flatten()
    if like.is_floating_point():
        # A value whose square overflows would only show that overflow depends on the spelling.
        exact = exact[exact.abs() < min(torch.finfo(like.dtype).max, 1e30) ** 0.5 / 4]
        steps = torch.tensor([0, 1, -1]) * torch.finfo(like.dtype).eps
        pool = (widened(exact.to(like.dtype))[:, None] * (1 + steps.double())).flatten()
    else:
        limits = torch.iinfo(like.dtype)
        pool = (exact.round()[:, None] + torch.tensor([0, 1, -1])).flatten()
        pool = pool[(pool >= max(limits.min, -(2**53))) & (pool <= min(limits.max, 2**53))]
    positions = (torch.arange(like.numel()) + turn * like.numel()) % len(pool)
    # The first stretch holds each value once, and the rest shuffles them, so that neighbours vary.
    later = positions[len(pool) :]
    later.copy_(later[torch.randperm(len(later), generator=torch.Generator().manual_seed(turn))])
    return pool[positions].view(like.shape).to(like.dtype)


def with_non_finite(like: torch.Tensor) -> torch.Tensor:
    """A few of each, so that a result that does not depend on them stays finite."""
    values = widened(like).flatten().clone()
    generator = torch.Generator().manual_seed(0)
    # One value in 16, so that both sides of a mask get some, but not so many as to fill an image.
    count = min(max(len(values) // 16, 3), 24, len(values))
    positions = torch.randperm(len(values), generator=generator)[:count]
    values[positions] = torch.tensor([math.nan, math.inf, -math.inf]).double().repeat(8)[:count]
    return values.view(like.shape).to(like.dtype)


def _numbers(node: Node, program: Program) -> Iterator[float]:
    """An integer counts only in a pointwise operator; elsewhere it is an axis or a size."""
    kinds = (int, float) if is_pointwise(node) or op_name(node).startswith("full") else float
    for argument in pytree.tree_leaves((node.args, node.kwargs)):
        numbers: list[float] = []
        if isinstance(argument, kinds):
            numbers = [argument]
        elif _is_small(argument) and (table := program.constant(argument)) is not None:
            numbers = [] if table.is_complex() else widened(table).flatten().tolist()
        yield from (float(number) for number in numbers if math.isfinite(number))


def _is_small(argument: object) -> bool:
    if not isinstance(argument, Node) or not is_tensor(argument):
        return False
    return is_static(*shape(argument)) and math.prod(shape(argument)) <= _LARGEST_TABLE
