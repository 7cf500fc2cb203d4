"""Run a reproducer again, and shrink it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine.ops import is_tensor
from et_passkit.engine.program import Program
from et_passkit.errors import PassError, PasskitError
from et_passkit.excerpt import excerpt
from et_passkit.planning import Plan, plan
from et_passkit.report import Report
from et_passkit.reproducer import Reproducer
from et_passkit.runner import Runner
from et_passkit.verification.interpreter import node_values
from et_passkit.verification.samples import EXAMPLE, Sample, make_up


def replay(folder: str | PathLike[str]) -> Report:
    """Run a reproducer's pass. Raises its `PassError` again, or reports that it now succeeds."""
    reproducer = Reproducer.read(Path(folder))
    return _run(reproducer, _plan_for(reproducer))


def shrink(folder: str | PathLike[str], output: str | PathLike[str] | None = None) -> Path:
    """Write a reproducer of the few nodes that still fail, by default to ``<folder>-shrunk``."""
    folder = Path(folder).resolve()
    destination = Path(output) if output else folder.with_name(f"{folder.name}-shrunk")
    if destination.exists():
        raise PasskitError(f"{destination} exists already. Remove it, or name another output.")
    whole = smallest = Reproducer.read(folder)
    replayed = _plan_for(whole)
    failure = _failure(whole, replayed)
    if failure is None:
        raise PasskitError(
            f"{whole.manifest['pass']} no longer fails on {folder}; nothing to shrink."
        )

    program = Program(whole.program)
    values = _values(program, whole)
    nodes = [node for node in program.graph.nodes if node.op == "call_function" and is_tensor(node)]
    size = len(nodes)
    while size > 1:
        size, start = size // 2, 0
        while start < len(nodes) and len(nodes) > 1:
            rest = nodes[:start] + nodes[start + size :]
            candidate = _part(whole, program, rest, values)
            again = candidate and _failure(candidate, replayed)
            if candidate and again and _kind(again) == _kind(failure):
                nodes = rest
                smallest = replace(candidate, manifest=whole.manifest | {"error": str(again)})
            else:
                start += size
    return smallest.write(destination)


def _plan_for(reproducer: Reproducer) -> Plan:
    """The recorded plan, as far as it is installed. Only the pass that failed has to be."""
    target, culprit = reproducer.manifest["target"], reproducer.manifest["pass"]
    offered = plan(target, only=[culprit])
    declared = {step.name: step.spec.options for step in (*offered.steps, *offered.off)}
    options = {
        name: {key: option for key, option in recorded.items() if key in declared[name]}
        for name, recorded in reproducer.options.items()
        if name in declared
    }
    return plan(target, only=options, options=options)


def _run(reproducer: Reproducer, replayed: Plan) -> Report:
    manifest = reproducer.manifest
    replayed = replace(replayed, report=Report())
    steps = [
        s for s in replayed.steps if (s.name, s.stage) == (manifest["pass"], manifest["stage"])
    ]
    if not steps:
        raise PasskitError(
            f"{manifest['pass']} is no longer in the stage {manifest['stage']}. Install the "
            f"versions that the reproducer was written with: {manifest['versions']}."
        )
    Runner(replayed, Program(reproducer.subject(), manifest["scope"]), reproducer.inputs).run(steps)
    return replayed.report


def _failure(reproducer: Reproducer, replayed: Plan) -> PassError | None:
    try:
        _run(reproducer, replayed)
    except PassError as error:
        return error
    return None


def _kind(error: PassError) -> tuple[type, type]:
    return type(error), type(error.__cause__)


def _part(
    whole: Reproducer, program: Program, nodes: list[Node], values: Mapping[Node, Any]
) -> Reproducer | None:
    try:
        part, inputs = excerpt(program, set(nodes), values)
    except Exception:  # Not every set of nodes is a valid program.
        return None
    return replace(whole, program=part, inputs=inputs) if nodes else None


def _values(program: Program, reproducer: Reproducer) -> dict[Node, Any]:
    """What each tensor held on the example. Made up for those that cannot be computed."""
    found = dict(zip(program.user_inputs(), reproducer.inputs, strict=True))
    found |= node_values(program, (), Sample(EXAMPLE, tuple(reproducer.inputs), {}))
    generator = torch.Generator().manual_seed(0)
    rest = (
        n
        for n in program.graph.nodes
        if n.op == "call_function" and is_tensor(n) and n not in found
    )
    return found | {node: make_up(node.meta["val"], generator) for node in rest}
