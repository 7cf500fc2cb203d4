"""`tune`: let the vendor's cost estimate choose among the optional rewrites."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from executorch.exir import to_edge
from torch.export import ExportedProgram

from et_passkit.accuracy.parallel import in_parallel
from et_passkit.api.lowering import read_trial
from et_passkit.api.plan import Plan, targets_of
from et_passkit.api.tasks import Task
from et_passkit.contracts.errors import AccuracyError, PasskitError, describe
from et_passkit.contracts.spec import AUTO, canonical
from et_passkit.engine.process import contained
from et_passkit.lowering.pipeline import run_pipeline
from et_passkit.lowering.report import Report
from et_passkit.lowering.toolchains import toolchain_of
from et_passkit.planning.selection import Selection
from et_passkit.reporting.accuracy import Accuracy
from et_passkit.reporting.progress import Progress, reporter
from et_passkit.reporting.records import Cost
from et_passkit.reporting.tables import format_table
from et_passkit.search.loop import Goal, Search, Tried
from et_passkit.toolchain.ranges import ranges_kept
from et_passkit.verification.outputs import chance_db

Passes = frozenset[str]

# What a rewrite may cost against stock, as in the test kit. Half precision reaches about 60 dB, so
# a difference above that is no loss.
_ALLOWED_LOSS_DB, _LOSSLESS_DB = 1.0, 60.0
_TIMING_NOISE = 0.03  # What a plan must gain on the defaults, where the cost is a timing.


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


@contained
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

    Stock is one of the candidates. An estimate does not count operators on the CPU, so no plan
    beats stock by leaving more of them there, and none loses to it for leaving fewer. A timing
    counts them, and must beat the defaults by more than its noise. No plan wins by losing accuracy.
    Trials run on all cores where the vendor's compiler allows that.

    Args:
        sram_limit_kib: Reject plans whose estimate needs more SRAM than this.
        progress: Draw a bar if stderr is a terminal; or ``progress(label, done, total)``.
        options: Those of `lower`. Passes named in ``enable`` or ``disable`` are not switched.
            With ``min_sqnr_db`` or ``limits``, a trial must keep those, not stock's accuracy.
    """
    if isinstance(target, Plan):
        raise PasskitError("tune makes the plan itself. Give it a target name or a partitioner.")
    if isinstance(quantizer := options.get("quantizer"), str) and canonical(quantizer) == AUTO:
        raise PasskitError(
            "tune would repeat the search of 'auto' for every plan. Tune with a preset, then "
            "give the plan that it finds to lower with quantizer='auto'."
        )
    task = read_trial(model, inputs, target, options)
    with reporter(progress, is_long=True) as tell:
        return tuned(task, sram_limit_kib, tell)


def tuned(task: Task, sram_limit_kib: float | None, progress: Progress) -> Tuning:
    if task.unit.is_named:
        raise PasskitError("tune takes one method. Tune the slowest, and give lower that plan.")
    tuner = _Tuner(task, sram_limit_kib, progress)
    best, goal = tuner.search.run(tuner.proposals()), tuner.search.goal
    trials = {tried: tuner.trial(tried) for tried in tuner.search.trials}
    tuning = Tuning(tuner.plan_of(best.candidate), trials[best], tuple(trials.values()))
    stock, cost = tuner.search.trials[0].result, _cost(best)
    tuning.plan.report.stock_cost, tuning.plan.report.stock_profile = stock.cost, stock.profile
    if cost.shortfall:
        scores = best.result.accuracy.scores if best.result.accuracy else ()
        missed = "; ".join(str(score) for score in scores if score.shortfall)
        raise AccuracyError(
            f"No plan keeps the limits. With the best, {missed or 'nothing runs'}. Call lower with "
            f"the same validation to see where the accuracy is lost.\n{tuning}",
            cost.sqnr_db,
        )
    if goal.shortfall_db(cost):
        raise AccuracyError(
            f"No plan reaches {goal.min_sqnr_db:g} dB; the best has {cost.sqnr_db:.1f} dB. Call "
            f"lower with the same validation to see where the accuracy is lost.\n{tuning}",
            cost.sqnr_db,
        )
    if goal.excess_kib(cost):
        raise PasskitError(
            f"No plan fits in {sram_limit_kib:g} KiB of SRAM. Raise the limit, or use a smaller "
            f"model or input.\n{tuning}"
        )
    return tuning


class _Tuner:
    def __init__(self, task: Task, sram_limit_kib: float | None, progress: Progress) -> None:
        self._task, self._sram_limit_kib, self._progress = task, sram_limit_kib, progress
        self._defaults, *self._fallbacks = targets_of(task.plan)
        self._selection = self._defaults.selection or Selection()
        self._usual = frozenset(step.name for step in self._defaults.steps)
        self.search: Search[Passes, Report] = Search(self._lower, self._weighed, told=self._tell)

    def plan_of(self, passes: Passes, **settings: Any) -> Plan:
        selection = replace(self._selection, only=tuple(passes), enable=())
        return Plan(
            (self._defaults.with_settings(**settings).choosing(selection), *self._fallbacks)
        )

    def proposals(self) -> Iterator[list[Passes]]:
        search, usual, plans = self.search, self._usual, self._distinct_plans()
        self._progress("stock", 0, len(plans) + 1)
        yield [Passes()]
        search.goal = self._goal(search.trials[0].result)
        is_disturbed = _cost(search.trials[0]).is_timed or self._defaults.settings.observers
        if toolchain_of(self._defaults).survives_fork and not is_disturbed:
            search.each = in_parallel
        yield sorted(plans, key=lambda passes: sorted(passes ^ usual))
        # The switches that helped alone are added to the best of them, in the order of their gain.
        defaults, *alone = search.trials[1:]
        helpful = sorted(
            (t for t in alone if search.rank(t) < search.rank(defaults)), key=search.rank
        )
        for other in helpful[1:]:
            current = min(search.trials[1:], key=search.rank)
            yield [current.candidate ^ (other.candidate ^ usual)]

    def trial(self, tried: Tried[Passes, Report]) -> Trial:
        passes, goal = tried.candidate, self.search.goal
        signed = (f"{'+' if n in passes else '-'}{n}" for n in sorted(passes ^ self._usual))
        label = "stock" if tried is self.search.trials[0] else " ".join(signed) or "defaults"
        if tried.error:
            return Trial(label, passes, None, describe(tried.error))
        if (cost := _cost(tried)).shortfall:
            return Trial(label, passes, cost, "rejected: it misses a limit")
        is_short = goal.shortfall_db(cost)
        return Trial(
            label, passes, cost, f"rejected: below {goal.min_sqnr_db:.1f} dB" if is_short else ""
        )

    def _distinct_plans(self) -> list[Passes]:
        """One for each set of passes that fire: the defaults, and each switch alone."""
        (method,), usual = self._task.unit.methods.values(), self._usual
        fired = functools.cache(
            lambda passes: _fired(self.plan_of(passes, verify=False, observers=()), method.model)
        )
        tunable = {step.name for step in self._defaults.catalog.steps if step.spec.tunable}
        tunable -= {*self._selection.enable, *self._selection.disable}
        switches = sorted(
            n for n in tunable if n in fired(usual | {n}) or n in fired(frozenset({n}))
        )
        plans = reversed([usual, *(usual ^ {name} for name in switches)])
        return list({fired(passes): passes for passes in plans}.values())

    def _lower(self, passes: Passes) -> Report:
        request = self._task.request.changed(targets=targets_of(self.plan_of(passes, audit=False)))
        return replace(run_pipeline(self._task.unit, request, Report()).report, passes=[])

    def _weighed(self, tried: Tried[Passes, Report]) -> Cost:
        cost = _cost(tried)
        if cost.is_timed and cost.estimate and tried.candidate != self._usual:
            return replace(cost, estimate=cost.estimate * (1 + _TIMING_NOISE))
        return cost

    def _goal(self, stock: Report) -> Goal:
        if stock.cost is None or stock.cost.estimate is None:
            raise PasskitError(
                f"There is no cost estimate to tune {self._task.plan.target} with. Name a "
                "cost_model, or see that something is delegated: an NPU usually needs "
                "quantizer='int8'."
            )
        request = self._task.request
        cost_model = self._defaults.catalog.parts.build("cost_model", request.cost_model)
        floor = request.min_sqnr_db if request.has_limits else _floor_db(stock.accuracy)
        return Goal(floor, self._sram_limit_kib, cost_model.prefers_less_memory)

    def _tell(self, tried: Tried[Passes, Report], total: int) -> None:
        if (done := len(self.search.trials)) > 1:
            self._progress(self.trial(tried).label, done, total)


def _cost(tried: Tried[Passes, Report]) -> Cost:
    assert tried.result.cost is not None
    return tried.result.cost


def _floor_db(stock: Accuracy | None) -> float | None:
    if stock is None:
        return None
    return min(stock.sqnr_db - _ALLOWED_LOSS_DB - chance_db(stock.outputs), _LOSSLESS_DB)


def _fired(candidate: Plan, program: ExportedProgram) -> frozenset[str]:
    """The tunable passes that change the float model; this takes no lowering."""
    tunable = [step for step in candidate.steps if step.spec.tunable and not step.depth]
    program = candidate.pre_quant(program)
    if any(step.stage != "pre_quant" for step in tunable):
        with ranges_kept(program):
            candidate.transform(to_edge(program))
    changed = {record.name for record in candidate.report.passes if record.changed}
    return frozenset(changed.intersection(step.name for step in tunable))
