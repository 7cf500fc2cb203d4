"""Decide whether rounding explains the differences between two programs on one sample.

Depth amplifies a difference in the last bit, and a sort or a threshold makes it arbitrarily large.
So the programs are compared where the change meets the unchanged graph, at its borders. Where the
new value is within rounding of the old, the old one is put in its place, and what follows sees
identical operands. Any other difference flows on, and is judged at the outputs.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine import aliasing
from et_passkit.engine.program import Program
from et_passkit.verification import arithmetic, tolerance
from et_passkit.verification.change import Border, Change
from et_passkit.verification.evaluator import CannotRun, Semantics, Tap
from et_passkit.verification.interpreter import Result, trace
from et_passkit.verification.samples import Sample

Place = tuple[Hashable, int]
"""A border and which of its executions, or the name of a result and which call."""
Visit = Callable[[Place, torch.Tensor], torch.Tensor]

# Noisy runs in the second and third attempt. After 16, the chance that none has pushed a value
# across a threshold that it lies at is 1 in 65,536.
_FEW_TRIALS, _MANY_TRIALS = 4, 16
_MARGIN = 2  # Over the spread that was seen, because both programs round.


@dataclass(frozen=True)
class Unexplained:
    """A result that differs by more than rounding can account for."""

    name: str
    call: int
    violation: tolerance.Violation


def allowance(
    change: Change, sample: Sample, old: torch.Tensor, at_border: bool, is_replaced: bool = True
) -> Any:
    """What a value may differ by, before the program's own rounding is measured."""
    stated = change.spec.approximates if is_replaced else None
    allowed = tolerance.plain_allowance(old, change.cancels or not at_border, stated or 0)
    if sample.is_example or not tolerance.is_inexact(old):
        return allowed
    # Where the old program has no number for an input of our making, it promised nothing. A
    # mask's infinity at a border is meant, though.
    old = tolerance.comparable(old)
    undefined = old.isnan() if at_border and sample.is_finite else ~old.isfinite()
    return allowed.masked_fill(undefined, torch.inf) if undefined.any() else allowed


class RoundingAnalysis:
    """Up to three attempts, each dearer than the last, to explain the differences."""

    def __init__(self, change: Change, semantics: Semantics, sample: Sample) -> None:
        self._change, self._semantics, self._sample = change, semantics, sample
        self._before, self._after = change.difference.before, change.difference.after
        self._old_nodes = frozenset(filter(arithmetic.rounds, change.removed))
        self._new_nodes = frozenset(filter(arithmetic.rounds, change.added))
        self._matched: set[Place] = set()

    def explains(self) -> tuple[bool, Unexplained | None]:
        """Whether it does. If not, the first result that differs, where the last attempt ran."""
        attempts: list[Callable[[], Unexplained | None]] = [
            self._as_they_run,
            lambda: self._against_noise(_FEW_TRIALS, None),
            lambda: self._against_noise(_MANY_TRIALS, set(self._matched)),
        ]
        found = None
        for attempt in attempts[not self._change.borders and not self._is_approximate :]:
            try:
                if (found := attempt()) is None:
                    return True, None
            except CannotRun:  # A disturbed value broke a check or an index of the program.
                continue
        return False, found

    @property
    def _is_approximate(self) -> bool:
        return self._change.spec.approximates is not None

    def _as_they_run(self) -> Unexplained | None:
        return self._compare(self._semantics, *self._reference(self._semantics), {})

    def _against_noise(
        self, trials: int, contained: Collection[Place] | None
    ) -> Unexplained | None:
        """The noise stops at the borders that are ``contained``, or with None at all of them."""
        widely = self._semantics.with_kernel(arithmetic.wide(self._old_nodes))
        expected, results = self._reference(widely)
        spreads: dict[Place, torch.Tensor] = {}

        def measure(place: Place, noisy: torch.Tensor) -> torch.Tensor:
            old = expected.get(place)
            if old is None or old.shape != noisy.shape:
                return noisy
            moved = tolerance.distance(old, noisy)
            spreads[place] = moved.maximum(spreads[place]) if place in spreads else moved
            return old if contained is None or place in contained else noisy

        generator = torch.Generator().manual_seed(trials)
        noisily = self._semantics.with_kernel(arithmetic.wide(self._old_nodes, generator))
        # Noise stands for another way to round. A pass that only deletes brings none, and a
        # deleted comparison would flip under it and excuse its own removal.
        for _ in range(trials if self._old_nodes and self._change.adds_rounding else 0):
            for place, result in self._run(self._before, noisily, measure).items():
                measure(place, result.value)
        new = self._semantics.with_kernel(arithmetic.wide(self._new_nodes))
        return self._compare(new, expected, results, spreads)

    def _reference(
        self, semantics: Semantics
    ) -> tuple[dict[Place, torch.Tensor], dict[Place, Result]]:
        """The old program's values at the borders and in its results, and those results."""
        values: dict[Place, torch.Tensor] = {}

        def record(place: Place, value: torch.Tensor) -> torch.Tensor:
            values[place] = value.clone()
            return value

        results = self._run(self._before, semantics, record)
        return values | {place: result.value for place, result in results.items()}, results

    def _compare(
        self,
        semantics: Semantics,
        expected: dict[Place, torch.Tensor],
        old_results: dict[Place, Result],
        spreads: dict[Place, torch.Tensor],
    ) -> Unexplained | None:
        def violation(place: Place, new: torch.Tensor) -> tolerance.Violation | None:
            old, result = expected[place], old_results.get(place)
            if torch.equal(old, new):
                return None
            replaced = result is None or result.node is None or result.node in self._change.rewired
            allowed = allowance(self._change, self._sample, old, result is None, replaced)
            if place in spreads:
                allowed = allowed + self._margin(old, spreads[place])
            return tolerance.violation(old, new, allowed)

        def resynchronize(place: Place, new: torch.Tensor) -> torch.Tensor:
            if place not in expected or expected[place].shape != new.shape or violation(place, new):
                return new
            self._matched.add(place)
            return expected[place]

        self._matched.clear()
        new_results = self._run(self._after, semantics, resynchronize)
        for (name, call), result in new_results.items():
            if (name, call) in expected:
                if expected[name, call].shape != result.value.shape:
                    raise CannotRun(self._after.graph.output_node(), f"{name} changed its shape")
                if found := violation((name, call), result.value):
                    return Unexplained(str(name), call, found)
        return None

    def _margin(self, old: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        if not tolerance.is_inexact(old):
            return spread
        # In a long sum, a few trials may all happen to cancel at one element.
        least = tolerance.typical(tolerance.magnitude(spread)) if self._change.cancels else 0
        return _MARGIN * spread.clamp(min=least)

    def _run(self, program: Program, semantics: Semantics, visit: Visit) -> dict[Place, Result]:
        taps: dict[Node, dict[Node, Tap]] = defaultdict(dict)
        for border in self._change.borders:
            is_old = program is self._before
            user, source = (
                (border.old_user, border.old) if is_old else (border.new_user, border.new)
            )
            in_place = source in aliasing.written(user)
            taps[user][source] = functools.partial(_tap, border, itertools.count(), visit, in_place)
        calls = trace(program, replace(semantics, taps=dict(taps)), self._sample).calls
        return {
            (name, call): result
            for call, results in enumerate(calls)
            for name, result in results.items()
            if isinstance(result.value, torch.Tensor)
        }


def _tap(
    border: Border,
    executions: itertools.count[int],
    visit: Visit,
    in_place: bool,
    value: torch.Tensor,
) -> torch.Tensor:
    wanted = visit((border, next(executions)), value)
    if wanted is value:
        return value
    return (value if in_place else torch.empty_like(value)).copy_(wanted)
