"""A search proposes candidates. This loop tries them, within a budget, and ranks them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from et_passkit.reporting.records import Cost

Candidate = TypeVar("Candidate")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Goal:
    """The limits that a result must keep. Within them, the cheapest wins."""

    min_sqnr_db: float | None = None
    sram_limit_kib: float | None = None
    prefers_less_memory: bool = False

    def shortfall_db(self, cost: Cost) -> float:
        if self.min_sqnr_db is None or cost.sqnr_db is None:
            return 0.0
        return max(self.min_sqnr_db - cost.sqnr_db, 0.0)

    def excess_kib(self, cost: Cost) -> float:
        limit = math.inf if self.sram_limit_kib is None else self.sram_limit_kib
        return max((cost.sram_kib or 0) - limit, 0.0)

    def rank(self, cost: Cost) -> tuple[float, ...]:
        """Lower is better. Operators on the CPU come first, unless their time is counted."""
        if cost.estimate is None:
            return (math.inf,)
        misses = cost.shortfall, self.shortfall_db(cost), self.excess_kib(cost)
        sram = (cost.sram_kib or 0) * self.prefers_less_memory
        return (
            *misses,
            0 if cost.is_timed else cost.cpu_operators,
            sram,
            cost.estimate,
            cost.delegates,
        )


@dataclass(frozen=True, eq=False)
class Tried(Generic[Candidate, Result]):
    candidate: Candidate
    outcome: Result | Exception

    @property
    def error(self) -> Exception | None:
        return self.outcome if isinstance(self.outcome, Exception) else None

    @property
    def result(self) -> Result:
        """Raises the error, for a candidate that the search cannot do without."""
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


def one_by_one(jobs: Sequence[Callable[[], Any]]) -> Iterable[Any]:
    """Each job's result, or its error."""
    for job in jobs:
        try:
            yield job()
        except Exception as error:
            yield error


@dataclass
class Search(Generic[Candidate, Result]):
    """The budget is a count and no time, so a busy machine finds the same.

    Attributes:
        each: Runs the jobs of one round, as `one_by_one` does.
        told: Hears of each trial, and of how many there will be when its round ends.
    """

    evaluate: Callable[[Candidate], Result]
    cost: Callable[[Tried[Candidate, Result]], Cost]
    goal: Goal = field(default_factory=Goal)
    most_trials: int | None = None
    each: Callable[[Sequence[Callable[[], Any]]], Iterable[Any]] = one_by_one
    told: Callable[[Tried[Candidate, Result], int], None] = lambda tried, total: None
    trials: list[Tried[Candidate, Result]] = field(default_factory=list)

    def run(self, rounds: Iterable[Sequence[Candidate]]) -> Tried[Candidate, Result]:
        """The best. ``rounds`` is read lazily, so each may depend on the `trials` before it."""
        for proposed in rounds:
            candidates = proposed[: self.most_trials and self.most_trials - len(self.trials)]
            total, jobs = (
                len(self.trials) + len(candidates),
                [partial(self.evaluate, c) for c in candidates],
            )
            for pair in zip(candidates, self.each(jobs), strict=True):
                self.trials.append(Tried(*pair))
                self.told(self.trials[-1], total)
            if len(self.trials) == self.most_trials:
                break
        return self.best

    @property
    def best(self) -> Tried[Candidate, Result]:
        """Of equals, the earliest."""
        return min(self.trials, key=self.rank)

    def rank(self, tried: Tried[Candidate, Result]) -> tuple[float, ...]:
        return (math.inf,) if tried.error else self.goal.rank(self.cost(tried))
