"""`tune`: let the vendor's cost estimate choose among the optional rewrites."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from executorch.exir import to_edge
from torch.export import ExportedProgram

from et_passkit.accuracy.metrics import chance_db
from et_passkit.api.capturing import capture
from et_passkit.api.lowering import lowered, split_options
from et_passkit.api.plan import Plan, plan
from et_passkit.api.toolchains import toolchain_of
from et_passkit.contracts.errors import AccuracyError, PasskitError
from et_passkit.contracts.spec import AUTO, canonical, canonical_names
from et_passkit.reporting.accuracy import Accuracy
from et_passkit.reporting.deployment import ProfileRow
from et_passkit.reporting.progress import reporter
from et_passkit.reporting.records import Cost
from et_passkit.reporting.tables import format_table
from et_passkit.search.parallel import in_parallel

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

    Stock is one of the candidates. The estimate does not count operators on the CPU, so no plan
    beats stock by leaving more of them there, and none loses to it for leaving fewer. Nor does one
    win by losing accuracy. Trials run on all cores where the vendor's compiler allows that.

    Args:
        sram_limit_kib: Reject plans whose estimate needs more SRAM than this.
        progress: Draw a bar if stderr is a terminal; or ``progress(label, done, total)``.
        options: Those of `lower`. Passes named in ``enable`` or ``disable`` are not switched.
            With ``min_sqnr_db``, a trial must reach that, in place of stock's accuracy.
    """
    lowering, planning = split_options(options)
    lowering |= {key: list(item) for key, item in lowering.items() if isinstance(item, Iterator)}
    lowering["progress"] = False
    floor = lowering.get("min_sqnr_db")
    if isinstance(target, Plan):
        raise PasskitError("tune makes the plan itself. Give it a target name or a partitioner.")
    if isinstance(model, Mapping):
        raise PasskitError("tune takes one method. Tune the slowest, and give lower that plan.")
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

    def attempt(label: str, passes: frozenset[str]) -> tuple[Trial, float | None, list[ProfileRow]]:
        """Also the least SQNR that is as good as this trial's, and its profile."""
        candidate = plan_of(passes, audit=False)
        lowered(model, inputs, candidate, estimates=True, explains=False, **lowering)
        report = candidate.report
        return Trial(label, passes, report.cost), _floor_db(report.accuracy), report.profile

    def label_of(passes: frozenset[str]) -> str:
        signed = (f"{'+' if name in passes else '-'}{name}" for name in sorted(passes ^ usual))
        return " ".join(signed) or "defaults"

    def run(plans: list[frozenset[str]]) -> list[Trial]:
        jobs = [functools.partial(attempt, label_of(passes), passes) for passes in plans]
        found = []
        for passes, result in zip(plans, in_parallel(jobs, forks), strict=True):
            is_failed = isinstance(result, str)
            trial = Trial(label_of(passes), passes, None, result) if is_failed else result[0]
            if _shortfall(trial, floor):
                trial = replace(trial, error=f"rejected: below {floor:.1f} dB")
            found.append(trial)
            report(trial.label, len(trials) + len(found), len(trials) + len(plans))
        return found

    program = capture(model, inputs, lowering.get("dynamic_shapes"))[0]
    fired = functools.cache(
        lambda passes: _fired(plan_of(passes, verify=False, observers=()), program)
    )
    usual = frozenset(step.name for step in defaults.steps)
    tunable = {step.name for step in (*defaults.steps, *defaults.off) if step.spec.tunable} - pinned
    switches = sorted(n for n in tunable if n in fired(usual | {n}) or n in fired(frozenset({n})))

    # One plan for each set of passes that fire: the defaults, and each switch alone.
    plans = {
        fired(passes): passes for passes in reversed([usual, *(usual ^ {n} for n in switches)])
    }
    toolchain = toolchain_of(defaults)
    forks = toolchain.survives_fork and not planning.get("observers")
    with reporter(progress, is_long=True) as report:
        report("stock", 0, len(plans) + 1)
        stock, stock_floor, stock_profile = attempt("stock", frozenset())
        if stock.cost is None or stock.cost.estimate is None:
            raise PasskitError(
                f"There is no cost estimate to tune {defaults.target} with. Its plugin gives none, "
                "or nothing was delegated; an NPU usually needs quantizer='int8'."
            )
        floor = stock_floor if floor is None else floor
        goal = _Goal(sram_limit_kib, floor, toolchain.prefers_less_memory())
        rank, trials = goal.rank, [stock]
        if _shortfall(stock, floor):
            trials = [replace(stock, error=f"rejected: below {floor:.1f} dB")]
        trials += run(sorted(plans.values(), key=lambda passes: sorted(passes ^ usual)))
        # The switches that helped alone are added to the best of them, in the order of their gain.
        helpful = sorted((t for t in trials[2:] if rank(t) < rank(trials[1])), key=rank)
        current = helpful[0] if helpful else trials[1]
        for other in helpful[1:]:
            trials += run([current.passes ^ (other.passes ^ usual)])
            current = min(current, trials[-1], key=rank)

    best = min(trials, key=rank)
    tuning = Tuning(plan_of(best.passes), best, tuple(trials))
    tuning.plan.report.stock_cost, tuning.plan.report.stock_profile = stock.cost, stock_profile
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


@dataclass(frozen=True)
class _Goal:
    sram_limit_kib: float | None
    floor_db: float | None
    prefers_less_memory: bool

    def rank(self, trial: Trial) -> tuple[float, ...]:
        """Lower is better: lost accuracy, SRAM beyond the limit, CPU operators, and then cost."""
        if (cost := trial.cost) is None or cost.estimate is None:
            return (math.inf,)
        sram = cost.sram_kib or 0
        over = 0.0 if self.sram_limit_kib is None else max(sram - self.sram_limit_kib, 0)
        costs = sram * self.prefers_less_memory, cost.estimate, cost.delegates
        return _shortfall(trial, self.floor_db), over, cost.cpu_operators, *costs


def _fired(candidate: Plan, program: ExportedProgram) -> frozenset[str]:
    """The tunable passes that change the float model; this takes no lowering."""
    tunable = [step for step in candidate.steps if step.spec.tunable and not step.depth]
    program = candidate.pre_quant(program)
    if any(step.stage != "pre_quant" for step in tunable):
        candidate.transform(to_edge(program))
    changed = {record.name for record in candidate.report.passes if record.changed}
    return frozenset(changed.intersection(step.name for step in tunable))
