"""`tune`: let the vendor's cost estimate choose among the optional rewrites."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from executorch.exir import to_edge
from torch.export import ExportedProgram

from et_passkit.accuracy.metrics import chance_db
from et_passkit.api.lowering import capture, lowered, split_options
from et_passkit.api.plan import Plan, plan
from et_passkit.contracts.errors import AccuracyError, PasskitError, one_line
from et_passkit.contracts.spec import AUTO, canonical, canonical_names
from et_passkit.reporting.accuracy import Accuracy
from et_passkit.reporting.progress import reporter
from et_passkit.reporting.records import Cost
from et_passkit.reporting.tables import format_table

# What a rewrite may cost against stock, as in the test kit. Half precision reaches about 60 dB, so
# a difference above that is no loss.
_ALLOWED_LOSS_DB, _LOSSLESS_DB = 1.0, 60.0


@dataclass(frozen=True)
class Trial:
    """One lowering. ``cost`` is None if it failed. ``error`` says how, or why it was rejected."""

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
        rows = [
            ("*" * (t is self.best), t.label, ", ".join(map(str, filter(None, (t.cost, t.error)))))
            for t in self.trials
        ]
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
    the estimate does not count, or by losing accuracy. Only a limit that stock breaks can make the
    result slower.

    Args:
        sram_limit_kib: Reject plans whose estimate needs more SRAM than this.
        progress: Draw a bar if stderr is a terminal; or ``progress(label, done, total)``.
        options: Those of `lower`. Passes named in ``enable`` or ``disable`` are not switched.
            With ``min_sqnr_db``, a trial must reach that, in place of stock's accuracy.
    """
    lowering, planning = split_options(options)
    lowering |= {key: list(item) for key, item in lowering.items() if isinstance(item, Iterator)}
    lowering["progress"] = False
    floor = minimum = lowering.get("min_sqnr_db")
    if isinstance(target, Plan):
        raise PasskitError("tune makes the plan itself. Give it a target name or a partitioner.")
    if isinstance(quantizer := lowering.get("quantizer"), str) and canonical(quantizer) == AUTO:
        raise PasskitError(
            "tune would repeat the search of 'auto' for every plan. Tune with a preset, then "
            "give the plan that it finds to lower with quantizer='auto'."
        )
    defaults = plan(target, **planning)
    planning["disable"] = canonical_names(planning.get("disable", ()))  # Also a preset's passes.
    pinned = {*canonical_names(planning.pop("enable", ())), *planning["disable"]}
    planning.pop("only", None)

    def plan_of(passes: Iterable[str], **changes: Any) -> Plan:
        return plan(target, only=passes, **planning | changes)

    def attempt(label: str, passes: frozenset[str]) -> Trial:
        nonlocal floor
        candidate = plan_of(passes, audit=False)
        try:
            lowered(model, inputs, candidate, estimates=True, explains=False, **lowering)
        except Exception as error:
            if not trials:
                raise
            return Trial(label, passes, None, one_line(error))
        if not trials and minimum is None:
            floor = _floor_db(candidate.report.accuracy)
        trial = Trial(label, passes, candidate.report.cost)
        is_short = _shortfall(trial, floor)
        return replace(trial, error=f"rejected: below {floor:.1f} dB") if is_short else trial

    program = capture(model, inputs, lowering.get("dynamic_shapes"))[0]
    fired = functools.cache(
        lambda passes: _fired(plan_of(passes, verify=False, observers=()), program)
    )
    usual = frozenset(step.name for step in defaults.steps)
    tunable = {step.name for step in (*defaults.steps, *defaults.off) if step.spec.tunable} - pinned
    switches = sorted(n for n in tunable if n in fired(usual | {n}) or n in fired(frozenset({n})))

    trials: list[Trial] = []
    with reporter(progress) as report:
        report("stock", 0, len(switches) + 2)
        trials.append(attempt("stock", frozenset()))
        if trials[0].cost is None or trials[0].cost.estimate is None:
            raise PasskitError(
                f"There is no cost estimate to tune {defaults.target} with. Its plugin gives none, "
                "or nothing was delegated; an NPU usually needs quantizer='int8'."
            )
        rank = functools.partial(_rank, stock=trials[0].cost, limit=sram_limit_kib, floor=floor)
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
    if best.cost and _shortfall(best, floor):
        raise AccuracyError(
            f"No plan reaches {floor:g} dB; the best has {best.cost.sqnr_db:.1f} dB. Call lower "
            f"with the same validation to see where the accuracy is lost.\n{tuning}",
            best.cost.sqnr_db,
        )
    if rank(best)[1]:
        raise PasskitError(
            f"No plan fits in {sram_limit_kib:g} KiB of SRAM. Raise the limit, or use a smaller "
            f"model or input.\n{tuning}"
        )
    return tuning


def _floor_db(stock: Accuracy | None) -> float | None:
    if stock is None:
        return None
    return min(stock.sqnr_db - _ALLOWED_LOSS_DB - chance_db(stock.outputs), _LOSSLESS_DB)


def _shortfall(trial: Trial, floor: float | None) -> float:
    reached = trial.cost.sqnr_db if trial.cost else None
    return 0.0 if floor is None or reached is None else max(floor - reached, 0.0)


def _rank(trial: Trial, stock: Cost, limit: float | None, floor: float | None) -> tuple[float, ...]:
    """Lower is better: first lost accuracy, then SRAM beyond the limit, then losing to stock."""
    cost = trial.cost
    if cost is None or cost.estimate is None or stock.estimate is None:
        return (float("inf"),)
    over = 0.0 if limit is None else max((cost.sram_kib or 0) - limit, 0)
    worse = cost.estimate > stock.estimate or cost.cpu_operators > stock.cpu_operators
    return _shortfall(trial, floor), over, worse, cost.cpu_operators, cost.estimate, cost.delegates


def _fired(candidate: Plan, program: ExportedProgram) -> frozenset[str]:
    """The tunable passes that change the float model; this takes no lowering."""
    tunable = [step for step in candidate.steps if step.spec.tunable and not step.depth]
    program = candidate.pre_quant(program)
    if any(step.stage != "pre_quant" for step in tunable):
        candidate.transform(to_edge(program))
    changed = {record.name for record in candidate.report.passes if record.changed}
    return frozenset(changed.intersection(step.name for step in tunable))
