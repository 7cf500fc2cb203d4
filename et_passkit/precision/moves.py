"""Steps towards less precision, and the best of them for an amount of noise."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from et_passkit.precision.groups import Group


@dataclass(frozen=True)
class Move:
    """One group goes to int8, or its weights to ``levels``.

    ``noise`` and ``saving`` come on top of those of the move ``after`` which this one is made.
    """

    group: Group
    levels: int | None
    noise: float
    saving: float
    after: Move | None = None

    @property
    def price(self) -> float:
        own = self.noise / self.saving if self.saving > 0 else math.inf
        return max(own, self.after.price) if self.after else own


@dataclass(frozen=True)
class Mix:
    """The groups that go to int8, and the largest code of some groups' weights."""

    narrowed: frozenset[Group] = frozenset()
    levels: Mapping[Group, int] = field(default_factory=dict)

    @classmethod
    def of(cls, moves: Sequence[Move]) -> Mix:
        narrowed = frozenset(move.group for move in moves if move.levels is None)
        return cls(narrowed, {move.group: move.levels for move in moves if move.levels})


def by_price(moves: Iterable[Move]) -> list[Move]:
    """Those that save something, the most for their noise first."""
    return sorted((move for move in moves if move.price < math.inf), key=lambda move: move.price)


def affordable(moves: Sequence[Move], allowance: float) -> tuple[Move, ...]:
    """Take each move in turn whose noise still fits."""
    taken: dict[Move, None] = {}
    for move in moves:
        if move.noise <= allowance and (move.after is None or move.after in taken):
            taken[move] = None
            allowance -= move.noise
    return tuple(taken)
