"""`tune`: let the vendor's cost estimate choose among the optional rewrites."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from executorch.exir import to_edge
from rich.console import Console
from rich.progress import Progress
from torch.export import ExportedProgram

from et_passkit.api.lowering import capture, measure, split_options
from et_passkit.api.plan import Plan, plan
from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.contracts.spec import canonical_names
from et_passkit.reporting.records import Cost
from et_passkit.reporting.tables import format_table


@dataclass(frozen=True)
class Trial:
    """One lowering. ``cost`` is None if it failed, and ``error`` then says how."""

    label: str
    passes: frozenset[str]
    cost: Cost | None
    error: str = ""


@dataclass(frozen=True)
class Tuning:
    """The best plan, to give to `lower` as its target, and the table of all that was tried."""

    plan: Plan
    best: Trial
    trials: tuple[Trial, ...]

    @property
    def stock(self) -> Trial:
        return self.trials[0]

    def __str__(self) -> str:
        rows = [("*" * (t is self.best), t.label, t.cost or t.error) for t in self.trials]
        return format_table(("", "trial", "cost"), rows)


def tune(
    model: Any,
    inputs: Any,
    target: Any,
    *,
    sram_limit_kib: float | None = None,
    progress: bool | Callable[[str, int, int], None] = True,
    **options: Any,
) -> Tuning:
    """Lower a model with and without each tunable pass that matches it, and keep the best.

    Stock is one of the candidates, and no plan beats it by leaving more operators to the CPU, which
    the estimate does not count. Only a limit that stock exceeds can make the result slower.

    Args:
        sram_limit_kib: Reject plans whose estimate needs more SRAM than this.
        progress: Draw a bar if stderr is a terminal; or ``progress(label, done, total)``.
        options: Those of `lower`. Passes named in ``enable`` or ``disable`` are not switched.
    """
    lowering, planning = split_options(options)
    if isinstance(lowering.get("calibration"), Iterator):
        lowering["calibration"] = list(lowering["calibration"])
    if isinstance(target, Plan):
        raise PasskitError("tune makes the plan itself. Give it a target name or a partitioner.")
    defaults = plan(target, **planning)
    pinned = {
        name for key in ("enable", "disable") for name in canonical_names(planning.pop(key, ()))
    }
    planning.pop("only", None)

    def plan_of(passes: Iterable[str], **changes: Any) -> Plan:
        return plan(target, only=passes, **planning | changes)

    def attempt(label: str, passes: frozenset[str]) -> Trial:
        try:
            return Trial(label, passes, measure(model, inputs, plan_of(passes), **lowering)[1])
        except Exception as error:
            if not trials:
                raise
            return Trial(label, passes, None, one_line(error))

    program = capture(model, inputs, lowering.get("dynamic_shapes"))[0]
    fired = functools.cache(
        lambda passes: _fired(plan_of(passes, verify=False, observers=()), program)
    )
    usual = frozenset(step.name for step in defaults.steps)
    tunable = {step.name for step in (*defaults.steps, *defaults.off) if step.spec.tunable} - pinned
    switches = sorted(n for n in tunable if n in fired(usual | {n}) or n in fired(frozenset({n})))

    trials: list[Trial] = []
    with _reporter(progress) as report:
        report("stock", 0, len(switches) + 2)
        trials.append(attempt("stock", frozenset()))
        if trials[0].cost is None or trials[0].cost.estimate is None:
            raise PasskitError(
                f"There is no cost estimate to tune {defaults.target} with. Its plugin gives none, "
                "or nothing was delegated; an NPU usually needs quantizer='int8'."
            )
        rank = functools.partial(_rank, stock=trials[0].cost, limit=sram_limit_kib)
        report("defaults", 1, len(switches) + 2)
        trials.append(current := attempt("defaults", usual))
        seen = {fired(usual)}
        for done, name in enumerate(switches, 2):
            passes = current.passes ^ {name}
            if fired(passes) in seen:
                continue
            seen.add(fired(passes))
            label = " ".join(f"{'+' if n in passes else '-'}{n}" for n in sorted(passes ^ usual))
            report(label, done, len(switches) + 2)
            trials.append(attempt(label, passes))
            current = min(current, trials[-1], key=rank)

    best = min(trials, key=rank)
    tuning = Tuning(plan_of(best.passes), best, tuple(trials))
    if rank(best)[0]:
        raise PasskitError(
            f"No plan fits in {sram_limit_kib:g} KiB of SRAM. Raise the limit, or use a smaller "
            f"model or input.\n{tuning}"
        )
    return tuning


def _rank(trial: Trial, stock: Cost, limit: float | None) -> tuple[float, ...]:
    """Lower is better: first the SRAM beyond the limit, then being worse than stock at all."""
    cost = trial.cost
    if cost is None or cost.estimate is None or stock.estimate is None:
        return (float("inf"),)
    over = 0.0 if limit is None else max((cost.sram_kib or 0) - limit, 0)
    worse = cost.estimate > stock.estimate or cost.cpu_operators > stock.cpu_operators
    return over, worse, cost.cpu_operators, cost.estimate, cost.delegates


def _fired(candidate: Plan, program: ExportedProgram) -> frozenset[str]:
    """The tunable passes that change the float model; this takes no lowering."""
    tunable = [step for step in candidate.steps if step.spec.tunable]
    program = candidate.pre_quant(program)
    if any(step.stage != "pre_quant" for step in tunable):
        candidate.transform(to_edge(program))
    changed = {record.name for record in candidate.report.passes if record.changed}
    return frozenset(changed.intersection(step.name for step in tunable))


@contextmanager
def _reporter(progress: Any) -> Iterator[Callable[[str, int, int], None]]:
    if callable(progress):
        yield progress
        return
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, disable=not (progress and console.is_terminal)
    ) as bar:
        task = bar.add_task("")
        yield lambda label, done, total: bar.update(
            task, description=label, completed=done, total=total
        )
