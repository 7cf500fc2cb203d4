"""`replay` and `shrink`."""

from __future__ import annotations

from functools import partial
from os import PathLike
from pathlib import Path

from et_passkit.accuracy.bisection import gap_db
from et_passkit.api.plan import Plan, plan, schedule_of, targets_of
from et_passkit.contracts.errors import AccuracyError, PasskitError
from et_passkit.contracts.spec import INT8
from et_passkit.lowering.isolating import through_backend, through_quantizer
from et_passkit.lowering.report import Report
from et_passkit.lowering.request import Request
from et_passkit.running.reproducer import Reproducer
from et_passkit.running.shrinking import rerun, smallest_failing


def replay(folder: str | PathLike[str]) -> Report:
    """Run a reproducer. Raises its `PassError` or `AccuracyError` again, or reports success."""
    reproducer = Reproducer.read(Path(folder))
    recorded = _plan_for(reproducer)
    if reproducer.manifest.limit_db is None:
        rerun(reproducer, schedule_of(recorded))
    else:
        _rerun_backend(reproducer, reproducer.manifest.limit_db, recorded)
    return recorded.report


def _rerun_backend(reproducer: Reproducer, limit_db: float, recorded: Plan) -> None:
    is_early = reproducer.manifest.stage == "pre_quant"
    request = Request(targets_of(recorded), INT8)
    backend = partial(through_quantizer if is_early else through_backend, request)
    if (found := gap_db(reproducer.program, reproducer.inputs, backend)) < limit_db:
        raise AccuracyError(
            f"The backend of {recorded.target} still computes this program at {found:.1f} dB "
            "against PyTorch. Send the reproducer to its vendor.",
            found,
        )


def shrink(folder: str | PathLike[str], output: str | PathLike[str] | None = None) -> Path:
    """Write a reproducer of the few nodes that still fail, by default to ``<folder>-shrunk``."""
    folder = Path(folder).resolve()
    destination = Path(output) if output else folder.with_name(f"{folder.name}-shrunk")
    if destination.exists():
        raise PasskitError(f"{destination} exists already. Remove it, or name another output.")
    whole = Reproducer.read(folder)
    if whole.manifest.limit_db is not None:
        raise PasskitError(f"{folder} was bisected when it was written. Use it as it is.")
    smallest = smallest_failing(whole, schedule_of(_plan_for(whole)))
    if smallest is None:
        raise PasskitError(
            f"{whole.manifest.pass_name} no longer fails on {folder}; nothing to shrink."
        )
    return smallest.write(destination)


def _plan_for(reproducer: Reproducer) -> Plan:
    """The recorded plan, as far as it is installed. Only the pass that failed has to be."""
    target = reproducer.manifest.target
    is_of_a_pass = reproducer.manifest.limit_db is None
    offered = plan(target, only=[reproducer.manifest.pass_name] * is_of_a_pass)
    declared = {step.name: step.spec.options for step in (*offered.steps, *offered.off)}
    options = {
        name: {key: option for key, option in recorded.items() if key in declared[name]}
        for name, recorded in reproducer.options.items()
        if name in declared
    }
    return plan(
        target, target_options=reproducer.manifest.target_options, only=options, options=options
    )
