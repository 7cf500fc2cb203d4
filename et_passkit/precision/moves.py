"""Steps towards less precision, and the set of them that saves most for an amount of noise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import optimize, sparse

from et_passkit.precision.groups import Group

# Limits by count, so that a busy machine finds the same.
_SOLVER = {"mip_rel_gap": 0.002, "node_limit": 2000}

Conversions = Mapping[tuple[Group, Group], float]
"""What it costs if the first group is int8 and the second is wide."""


@dataclass(frozen=True)
class Move:
    """One group goes to int8, or its weights to ``levels``."""

    group: Group
    levels: int | None
    noise: float
    saving: float


@dataclass(frozen=True)
class Mix:
    """The groups that go to int8, and the largest code of some groups' weights."""

    narrowed: frozenset[Group] = frozenset()
    levels: Mapping[Group, int] = field(default_factory=dict)

    @classmethod
    def of(cls, moves: Sequence[Move]) -> Mix:
        narrowed = frozenset(move.group for move in moves if move.levels is None)
        return cls(narrowed, {move.group: move.levels for move in moves if move.levels})

    def converting(self, conversions: Conversions) -> float:
        pairs = conversions.items()
        return sum(cost for (a, b), cost in pairs if a in self.narrowed and b not in self.narrowed)


def best_moves(moves: Sequence[Move], conversions: Conversions, noise: float) -> tuple[Move, ...]:
    """A knapsack, with one variable for each move and one for each conversion."""
    moves = [move for move in moves if move.noise <= noise]
    unit = max((move.saving for move in moves), default=0)
    if unit <= 0:
        return ()
    narrowing = {move.group: k for k, move in enumerate(moves) if move.levels is None}
    pairs = [pair for pair in conversions if pair[0] in narrowing]
    coarsened = list(dict.fromkeys(move.group for move in moves if move.levels))
    rows = sparse.lil_array((1 + len(coarsened) + len(pairs), len(moves) + len(pairs)))
    for k, move in enumerate(moves):
        rows[0, k] = move.noise / noise
        if move.levels:
            rows[1 + coarsened.index(move.group), k] = 1
    for k, (narrow, wide) in enumerate(pairs):
        row = 1 + len(coarsened) + k
        rows[row, narrowing[narrow]], rows[row, len(moves) + k] = 1, -1
        if wide in narrowing:
            rows[row, narrowing[wide]] = -1
    limits = [1] * (1 + len(coarsened)) + [0] * len(pairs)
    # Of two moves that save the same, the one with less noise wins.
    gains = [move.saving / unit - 1e-3 * (move.noise / noise + 0.1) for move in moves]
    solved = optimize.milp(
        [*(-gain for gain in gains), *(conversions[pair] / unit for pair in pairs)],
        integrality=np.arange(rows.shape[1]) < len(moves),
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(rows.tocsr(), ub=limits),
        options=dict(_SOLVER),
    )
    return () if solved.x is None else tuple(m for k, m in enumerate(moves) if solved.x[k] > 0.5)
