"""`replay` and `shrink`."""

from __future__ import annotations

from os import PathLike
from pathlib import Path

from et_passkit.api.plan import Plan, pipeline_of, plan
from et_passkit.api.report import Report
from et_passkit.contracts.errors import PasskitError
from et_passkit.running.reproducer import Reproducer
from et_passkit.running.shrinking import rerun, smallest_failing


def replay(folder: str | PathLike[str]) -> Report:
    """Run a reproducer's pass. Raises its `PassError` again, or reports that it now succeeds."""
    reproducer = Reproducer.read(Path(folder))
    recorded = _plan_for(reproducer)
    rerun(reproducer, pipeline_of(recorded))
    return recorded.report


def shrink(folder: str | PathLike[str], output: str | PathLike[str] | None = None) -> Path:
    """Write a reproducer of the few nodes that still fail, by default to ``<folder>-shrunk``."""
    folder = Path(folder).resolve()
    destination = Path(output) if output else folder.with_name(f"{folder.name}-shrunk")
    if destination.exists():
        raise PasskitError(f"{destination} exists already. Remove it, or name another output.")
    whole = Reproducer.read(folder)
    smallest = smallest_failing(whole, pipeline_of(_plan_for(whole)))
    if smallest is None:
        raise PasskitError(
            f"{whole.manifest.pass_name} no longer fails on {folder}; nothing to shrink."
        )
    return smallest.write(destination)


def _plan_for(reproducer: Reproducer) -> Plan:
    """The recorded plan, as far as it is installed. Only the pass that failed has to be."""
    target = reproducer.manifest.target
    offered = plan(target, only=[reproducer.manifest.pass_name])
    declared = {step.name: step.spec.options for step in (*offered.steps, *offered.off)}
    options = {
        name: {key: option for key, option in recorded.items() if key in declared[name]}
        for name, recorded in reproducer.options.items()
        if name in declared
    }
    return plan(target, only=options, options=options)
