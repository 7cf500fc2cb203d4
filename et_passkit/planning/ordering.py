"""Solve the order of passes from their ``after`` and ``before``."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace

from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.hookspecs import STAGE_HOOKS
from et_passkit.contracts.spec import STAGES, Stage
from et_passkit.contracts.step import Step


def order(steps: Sequence[Step]) -> list[Step]:
    """Stage by stage, each pass as early as its constraints allow, ties broken by name."""
    stages_of: dict[str, list[Stage]] = {}
    for step in steps:
        stages_of.setdefault(step.name, []).append(step.stage)
    return [
        step
        for stage in STAGES
        for step in _order_stage({s.name: s for s in steps if s.stage == stage}, stages_of)
    ]


def _order_stage(steps: dict[str, Step], stages_of: dict[str, list[Stage]]) -> Iterator[Step]:
    earlier: dict[str, set[str]] = {name: set() for name in sorted(steps)}
    reasons: dict[str, list[str]] = {name: [] for name in steps}
    for name, step in sorted(steps.items()):
        for relation, other in _constraints(step):
            if other in steps:
                first, second = (other, name) if relation == "after" else (name, other)
                earlier[second].add(first)
                reasons[name].append(f"{relation} {other}")
            elif other in stages_of:
                _check_stages(step, relation, other, stages_of[other])
                reasons[name].append(f"{relation} {other} (by stage)")
            else:
                reasons[name].append(f"{relation} {other} (absent, ignored)")

    sorter = graphlib.TopologicalSorter({name: sorted(needs) for name, needs in earlier.items()})
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(f"{name} ({steps[name].distribution})" for name in error.args[1])
        raise PasskitError(
            f"These passes must each run before the next, in a cycle: {cycle}. "
            "Remove one of the constraints, or disable one of the passes."
        ) from None
    ready: list[str] = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, name)
        name = heapq.heappop(ready)
        sorter.done(name)
        imposed = [f"before {other}" for other in steps if name in steps[other].spec.after]
        imposed += [f"after {other}" for other in steps if name in steps[other].spec.before]
        placement = "; ".join(dict.fromkeys(reasons[name] + sorted(imposed)))
        yield replace(steps[name], placement=placement or "by name")


def _constraints(step: Step) -> list[tuple[str, str]]:
    return [("after", other) for other in step.spec.after] + [
        ("before", other) for other in step.spec.before
    ]


def _check_stages(step: Step, relation: str, other: str, stages: list[Stage]) -> None:
    direction = -1 if relation == "after" else 1
    here = STAGES.index(step.stage)
    if not any((STAGES.index(stage) - here) * direction > 0 for stage in stages):
        raise PasskitError(
            f"{step.name} ({step.distribution}) comes from {STAGE_HOOKS[step.stage]} and cannot "
            f"run {relation} {other}, which comes from {STAGE_HOOKS[stages[0]]}. Remove the "
            "constraint, move one pass to the other hook, or disable one."
        )
