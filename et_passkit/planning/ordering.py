"""Solve the order of passes from their ``after`` and ``before``."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace

from et_passkit.contracts.errors import PasskitError, did_you_mean
from et_passkit.contracts.hookspecs import STAGE_HOOKS
from et_passkit.contracts.spec import CALIBRATED, STAGES
from et_passkit.contracts.step import Step
from et_passkit.planning.catalog import Catalog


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


def require_spelled(steps: Sequence[Step], catalog: Catalog) -> None:
    """A constraint on an absent pass is ignored, so a misspelt one would be too."""
    offered = {step.name for step in catalog.steps}
    for step in steps:
        for relation, name in [*_constraints(step), *(("unless", n) for n in step.spec.unless)]:
            if name in offered:
                continue
            namespace = name.partition(".")[0]
            installed = {known for known, _ in catalog.installed}
            if name not in installed and any(n.startswith(f"{namespace}.") for n in installed):
                raise PasskitError(
                    f"{step.name} ({step.distribution}) has {relation}={name!r}, and {namespace} "
                    f"has no such pass.{did_you_mean(name, installed)} Mend that, or disable it."
                )


def _phase(step: Step) -> tuple[int, int, int]:
    return step.depth, STAGES.index(step.stage), (None, *CALIBRATED).index(step.spec.calibrated)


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
    implied = _implied(earlier)
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, name)
        name = heapq.heappop(ready)
        sorter.done(name)
        imposed = [f"before {other}" for other in steps if name in steps[other].spec.after]
        imposed += [f"after {other}" for other in steps if name in steps[other].spec.before]
        told = dict.fromkeys(reasons[name] + sorted(imposed))
        placement = "; ".join(reason for reason in told if (name, reason) not in implied)
        yield replace(steps[name], placement=placement or "by name")


def _implied(earlier: dict[str, set[str]]) -> set[tuple[str, str]]:
    """The reasons that follow from others. In a long chain they would bury those that decide."""
    ancestors: dict[str, set[str]] = {}
    found = set()
    for name in graphlib.TopologicalSorter(earlier).static_order():
        indirect = set[str]().union(*(ancestors[other] for other in earlier[name]))
        ancestors[name] = indirect | earlier[name]
        for other in indirect & earlier[name]:
            found |= {(name, f"after {other}"), (other, f"before {name}")}
    return found


def _constraints(step: Step) -> list[tuple[str, str]]:
    return [("after", other) for other in step.spec.after] + [
        ("before", other) for other in step.spec.before
    ]


def _check_phases(step: Step, relation: str, others: list[Step]) -> None:
    if any((_phase(other) < _phase(step)) == (relation == "after") for other in others):
        return
    raise PasskitError(
        f"{step.name} ({step.distribution}) {_place(step)} and cannot run {relation} "
        f"{others[0].name}, which {_place(others[0]).rstrip(',')}. Remove the constraint, move "
        "one of the passes, or disable one."
    )


def _place(step: Step) -> str:
    if step.depth:
        seam = f"seam {step.spec.seam!r}" if step.spec.seam else "first seam"
        return f"comes from {STAGE_HOOKS[step.stage]}, for the backend's {seam},"
    graph = step.spec.calibrated and f", calibrated on the {step.spec.calibrated} graph,"
    return f"comes from {STAGE_HOOKS[step.stage]}{graph or ''}"
