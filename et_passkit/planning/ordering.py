"""Solve the order of passes from their ``after`` and ``before``."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace

from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.hookspecs import STAGE_HOOKS
from et_passkit.contracts.spec import STAGES
from et_passkit.contracts.step import Step


def order(steps: Sequence[Step]) -> list[Step]:
    """Stage by stage and seam by seam, each pass as early as it may run, ties broken by name."""
    namesakes: dict[str, list[Step]] = {}
    for step in steps:
        namesakes.setdefault(step.name, []).append(step)
    return [
        step
        for phase in sorted(set(map(_phase, steps)))
        for step in _order_phase({s.name: s for s in steps if _phase(s) == phase}, namesakes)
    ]


def _phase(step: Step) -> tuple[int, int]:
    """A pass that names no seam keeps its place in its stage, as `Plan.preprocess` runs it."""
    return step.depth if step.spec.seam else 0, STAGES.index(step.stage)


def _order_phase(steps: dict[str, Step], namesakes: dict[str, list[Step]]) -> Iterator[Step]:
    earlier: dict[str, set[str]] = {name: set() for name in sorted(steps)}
    reasons: dict[str, list[str]] = {name: [] for name in steps}
    for name, step in sorted(steps.items()):
        for relation, other in _constraints(step):
            if other in steps:
                first, second = (other, name) if relation == "after" else (name, other)
                earlier[second].add(first)
                reasons[name].append(f"{relation} {other}")
            elif other in namesakes:
                _check_phases(step, relation, namesakes[other])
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


def _check_phases(step: Step, relation: str, others: list[Step]) -> None:
    if any((_phase(other) < _phase(step)) == (relation == "after") for other in others):
        return
    other = others[0]
    if _phase(step)[0] != _phase(other)[0]:
        raise PasskitError(
            f"{step.name} ({step.distribution}) runs {_place(step)} and cannot run {relation} "
            f"{other.name}, which runs {_place(other)}. Remove the constraint, or disable one."
        )
    raise PasskitError(
        f"{step.name} ({step.distribution}) comes from {STAGE_HOOKS[step.stage]} and cannot "
        f"run {relation} {other.name}, which comes from {STAGE_HOOKS[other.stage]}. Remove the "
        "constraint, move one pass to the other hook, or disable one."
    )


def _place(step: Step) -> str:
    return f"at the backend's seam {step.spec.seam!r}" if step.spec.seam else "before any seam"
