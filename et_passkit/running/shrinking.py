"""Run a reproducer's pass again, and find the fewest nodes on which it still fails."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import msgspec
import torch
from torch.fx import Node

from et_passkit.contracts.errors import PassError, PasskitError
from et_passkit.engine.ops import is_tensor
from et_passkit.engine.program import Program
from et_passkit.planning.schedule import Schedule
from et_passkit.running.reproducer import Reproducer
from et_passkit.running.runner import Runner
from et_passkit.running.subgraph import extract_subgraph
from et_passkit.verification.evaluator import Semantics
from et_passkit.verification.interpreter import node_values
from et_passkit.verification.samples import EXAMPLE, Sample, synthesize


def rerun(reproducer: Reproducer, schedule: Schedule) -> None:
    """Raises the pass's `PassError` if it still fails."""
    manifest = reproducer.manifest
    steps = [s for s in schedule.steps if (s.name, s.stage) == (manifest.pass_name, manifest.stage)]
    if not steps:
        raise PasskitError(
            f"{manifest.pass_name} is no longer in the stage {manifest.stage}. Install the "
            f"versions that the reproducer was written with: {manifest.versions}."
        )
    Runner(schedule, Program(reproducer.subject(), manifest.scope), reproducer.inputs).run(steps)


def minimized(nodes: list[Node], fails: Callable[[list[Node]], bool]) -> list[Node]:
    """Delta debugging: drop ever shorter runs of nodes, as long as the rest still ``fails``."""
    size = len(nodes)
    while size > 1:
        size, start = (size + 1) // 2, 0
        while start < len(nodes):
            rest = nodes[:start] + nodes[start + size :]
            if rest and fails(rest):
                nodes = rest
            else:
                start += size
    return nodes


def smallest_failing(whole: Reproducer, schedule: Schedule) -> Reproducer | None:
    """None if the whole does not fail."""
    failure, found = _failure(whole, schedule), [whole]
    if failure is None:
        return None
    program = Program(whole.program)
    values = _values(program, whole)

    def fails(nodes: list[Node]) -> bool:
        candidate = _part(whole, program, nodes, values)
        again = candidate and _failure(candidate, schedule)
        if not (candidate and again and _kind(again) == _kind(failure)):
            return False
        manifest = msgspec.structs.replace(whole.manifest, error=str(again))
        found.append(replace(candidate, manifest=manifest))
        return True

    minimized([n for n in program.graph.nodes if n.op == "call_function" and is_tensor(n)], fails)
    return found[-1]


def _failure(reproducer: Reproducer, schedule: Schedule) -> PassError | None:
    try:
        rerun(reproducer, schedule)
    except PassError as error:
        return error
    return None


def _kind(error: PassError) -> tuple[type, type]:
    return type(error), type(error.__cause__)


def _part(
    whole: Reproducer, program: Program, nodes: list[Node], values: Mapping[Node, Any]
) -> Reproducer | None:
    try:
        part = extract_subgraph(program, set(nodes), values)
    except Exception:  # Not every set of nodes is a valid program.
        return None
    return replace(whole, program=part.program, inputs=[values[node] for node in part.inputs])


def _values(program: Program, reproducer: Reproducer) -> dict[Node, Any]:
    """What each tensor held on the example. Made up for those that cannot be computed."""
    found = dict(zip(program.user_inputs(), reproducer.inputs, strict=True))
    found |= node_values(program, Semantics(), Sample(EXAMPLE, tuple(reproducer.inputs), {}))
    generator = torch.Generator().manual_seed(0)
    rest = (
        n
        for n in program.graph.nodes
        if n.op == "call_function" and is_tensor(n) and n not in found
    )
    return found | {node: synthesize(node.meta["val"], generator) for node in rest}
