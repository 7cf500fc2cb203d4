"""``quantizer="auto"``: the cheapest mix of precisions that meets a budget on the simulator.

The first lowering is in one preset. It gives each layer's cost and the backend's own noise. Mixes
are then tried on the fake-quantized graph, and the other lowerings confirm the best.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from et_passkit.contracts.errors import PassError, PasskitError, describe, warn
from et_passkit.contracts.parts import COARSEN_WEIGHTS
from et_passkit.contracts.spec import AUTO, INT8
from et_passkit.data.calls import is_held_out
from et_passkit.data.streams import in_closed_loop
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.lowering.lowered import Lowered, history_of
from et_passkit.lowering.pipeline import calibrate, pre_quant, quantize, run_pipeline, run_stretch
from et_passkit.lowering.report import Report
from et_passkit.lowering.request import Request
from et_passkit.lowering.routes import FEWER_LEVELS
from et_passkit.lowering.unit import Method, Unit, naming
from et_passkit.planning.saved import SavedMix
from et_passkit.planning.schedule import Schedule, Settings
from et_passkit.precision import counting
from et_passkit.precision.explaining import searched
from et_passkit.precision.moves import Move
from et_passkit.precision.planner import Planner
from et_passkit.reporting.progress import Progress
from et_passkit.reporting.quantization import Candidate, Quantization
from et_passkit.reporting.records import Cost
from et_passkit.search.loop import Goal, Search, Tried
from et_passkit.verification.evaluator import CannotRun
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.noise import decibels, noise_of
from et_passkit.verification.outputs import worst_db

_MOST_LOWERINGS = 3
_MARGIN_DB = 0.3  # A mix aims this far above the budget, because the backend rounds otherwise.
_LAST_MARGIN_DB = 0.7  # No lowering is left to mend a miss.
_DOUBT_DB = 0.5  # This near the budget when fake-quantized, plain int8 is worth a lowering.
_LEAST_GAIN = 0.01  # The share of the cost for which another lowering is made.
_SHORTEST_MS = 0.2  # A timing below this is mostly of the call, and not of the layers.
_PLOTTED_DB = range(-9, 19, 3)  # Other budgets, from the one given, whose mixes are predicted.


@dataclass(frozen=True)
class _Proposal:
    label: str
    mix: SavedMix
    moves: tuple[Move, ...] = ()


_Trial = Tried[_Proposal, Lowered]


def run_searching(
    unit: Unit, request: Request, report: Report, progress: Progress
) -> tuple[Lowered, dict[str, Quantization]]:
    """`run_pipeline`, after a search for each method that needs one. Also their accounts."""
    accounts = {}
    for name, method in unit.methods.items():
        if request.of(name).searches:
            with naming(name, unit.is_named):
                best, accounts[name] = _Auto(method, request.of(name), report, progress).run()
            history = history_of(best)
            if not unit.is_named:
                vars(report).update(vars(best.report))
                return Lowered(best, history, report), accounts
            made = history.unit.methods[name]
            judged = replace(method, validation=made.validation, labels=made.labels)
            unit = replace(unit, methods={**unit.methods, name: judged})
            request = replace(
                request, methods={**request.methods, name: history.routes[name].request}
            )
    return run_pipeline(unit, request, report, progress), accounts


class _Auto:
    def __init__(
        self, method: Method, request: Request, report: Report, progress: Progress
    ) -> None:
        self._request, self._report, self._progress = (
            replace(request, estimates=True),
            report,
            progress,
        )
        self._calibration, self._holds_out = list(method.batches), not method.validation
        if self._holds_out:  # A search must not judge on what it has fitted.
            places = list(filter(is_held_out, range(len(self._calibration))))
            held, labels = [self._calibration[k] for k in places], method.labels.get("calibration")
            self._calibration = [c for k, c in enumerate(self._calibration) if not is_held_out(k)]
            if not held:
                raise PasskitError(
                    "'auto' would have one batch to calibrate on and to judge by. Give several in "
                    "calibration=, or some in validation=."
                )
            method = replace(
                method, validation=held, labels={"validation": labels and labels.at(places)}
            )
        self._method, self._budget_db = method, request.min_sqnr_db or 0.0
        self._validation = list(map(pytree.tree_leaves, method.validation or ()))
        self._target = request.targets[0].catalog.target
        self._search = Search(self._lower, self._cost, Goal(request.min_sqnr_db), _MOST_LOWERINGS)
        self._planner: Planner | None = None

    def run(self) -> tuple[Lowered, Quantization]:
        """The cheapest result that meets the budget, or else the most accurate."""
        best = self._search.run(self._proposals())
        for error in filter(None, (trial.error for trial in self._search.trials)):
            _end_early(error)
        return best.result, self._account(best)

    def _proposals(self) -> Iterator[list[_Proposal]]:
        wide, trials = self._target.wide_preset, self._search.trials
        unfolded = self._in_int8(wide) if wide else None
        is_unknown = self._request.min_sqnr_db is None
        if (
            not unfolded
            or is_unknown
            or self._fake_quantized_db(unfolded) >= self._budget_db - _DOUBT_DB
        ):
            yield [_Proposal(INT8, SavedMix(INT8, self._holds_out))]
            # On a CPU, float may be faster than int8, and a timing shows that.
            is_done = not (wide and self._cost(trials[-1]).is_timed and self._trusts_estimates)
            if self._meets_budget(trials[-1]) and is_done:
                yield from self._mixes(trials[-1], self._made(trials[-1]).unfolded)
                return
        if wide:
            yield [_Proposal(wide, SavedMix(wide, self._holds_out))]
            if self._meets_budget(trials[-1]):
                yield from self._mixes(trials[-1], unfolded)

    def _mixes(self, start: _Trial, unfolded: Program | None) -> Iterator[list[_Proposal]]:
        """Each result corrects the prediction for the next."""
        trials, margin, factor = self._search.trials, _MARGIN_DB, 1.0
        try:
            self._start, self._planner = start, (planner := self._planned(start, unfolded))
            # The backend's and the wide layers' noise, which the preview lacks.
            unseen, best = noise_of(_sqnr_db(start)) - planner.noise(()), start
            while not trials[-1].error:
                self._budget_db = self._needed_db()
                if len(trials) == _MOST_LOWERINGS - 1 and best is start:
                    margin = _LAST_MARGIN_DB
                moves = planner.within(noise_of(self._budget_db + margin) / factor - unseen)
                gain = planner.saving(moves) - planner.saving(best.candidate.moves)
                tried = [trial.candidate.moves for trial in trials]
                if gain < _LEAST_GAIN * planner.cost or moves in tried:
                    return
                label = f"mix {sum(map(bool, tried)) + 1}"
                yield [_Proposal(label, planner.saved(moves, self._holds_out), moves)]
                if not trials[-1].error:
                    factor = noise_of(_sqnr_db(trials[-1])) / (planner.noise(moves) + unseen)
                    best = trials[-1] if self._meets_budget(trials[-1]) else best
        except Exception as error:
            _end_early(error)

    def _planned(self, start: _Trial, unfolded: Program | None) -> Planner:
        route, estimate = (
            history_of(start.result).routes[self._method.name],
            self._made(start).estimate,
        )
        assert route.scheme and unfolded
        operators = estimate.operators if estimate and self._trusts_estimates else ()
        costs = [cost for cost in operators if not cost.is_guessed]
        if all(
            s.name != COARSEN_WEIGHTS
            for s in route.vendors[0].schedule.adding([FEWER_LEVELS]).steps
        ):
            costs = [
                replace(cost, floor=None) for cost in costs
            ]  # No weights can get fewer levels.
        data = list(map(pytree.tree_leaves, self._calibration)), self._validation
        return Planner(
            route.scheme, unfolded, *data, costs, self._target.widens_results, self._progress
        )

    def _lower(self, proposal: _Proposal) -> Lowered:
        self._progress(f"Lowering {proposal.label}", len(self._search.trials), _MOST_LOWERINGS)
        request, report = replace(self._request, mix=proposal.mix), copy.deepcopy(self._report)
        try:
            return run_pipeline(Unit.of(self._method), request, report, self._progress)
        except PassError:
            self._report.passes = report.passes  # They show what failed.
            raise

    def _in_int8(self, wide: str) -> Program | None:
        """The graph of the wide preset's passes, in int8. Only a lowering verifies and reports."""
        self._progress("Calibrating", 0, 1)
        first, *others = self._request.targets
        presets = first.catalog.parts.presets
        steps = first.adding(presets[name] for name in {INT8, wide} & presets.keys()).steps
        floats = tuple(
            s for s in steps if s.spec.calibrated in (None, "float") and not s.spec.remedy
        )
        quiet = Schedule(first.catalog, Settings(False, first.settings.on_failure), floats)
        request = replace(
            self._request, targets=(quiet, *others), mix=SavedMix(INT8, self._holds_out)
        )
        return run_stretch(self._method, request, pre_quant, calibrate, quantize).unfolded

    def _fake_quantized_db(self, unfolded: Program) -> float:
        programs = Program(self._method.model), unfolded
        runs = (in_closed_loop(Eager(one), self._method.feedback) for one in programs)
        try:
            expected, actual = (list(map(run, self._validation)) for run in runs)
            return worst_db(expected, actual)
        except CannotRun:  # The lowering will say why nothing can be measured.
            return math.inf

    @property
    def _trusts_estimates(self) -> bool:
        """Our own count of a whole model does not know the layers' widths. The planner's does."""
        first = self._made(self._search.trials[0]).estimate
        is_brief = first and first.unit == "ms" and first.is_timed and first.value < _SHORTEST_MS
        return not (is_brief or (first and first.unit == counting.UNIT))

    def _made(self, trial: _Trial) -> Method:
        return history_of(trial.result).unit.methods[self._method.name]

    def _meets_budget(self, trial: _Trial) -> bool:
        cost = trial.result.report.cost
        return bool(cost and not (cost.shortfall or self._search.goal.shortfall_db(cost)))

    def _needed_db(self) -> float:
        """Limits on metrics as an SQNR, by the errors of the lowering that came nearest to them."""
        if not self._request.limits:
            return self._budget_db
        trials = self._search.trials
        analyses = ((trial, self._made(trial).analysis) for trial in trials)
        rooms = {trial: analysis.room_db() for trial, analysis in analyses if analysis}
        nearest = min(rooms, key=lambda trial: abs(rooms[trial]))
        missed = (_sqnr_db(t) + _DOUBT_DB for t in trials if not self._meets_budget(t))
        return max(_sqnr_db(nearest) - rooms[nearest], self._request.min_sqnr_db or 0.0, *missed)

    def _cost(self, trial: _Trial) -> Cost:
        """It is our count, unless the vendor's is by operator. Another may not be of time."""
        cost, planner = trial.result.report.cost, self._planner
        assert cost is not None
        estimates = [self._made(one).estimate for one in self._search.trials if not one.error]
        are_by_operator = all(estimate and estimate.operators for estimate in estimates)
        if planner is None or (are_by_operator and self._trusts_estimates):
            return replace(cost, estimate=cost.estimate or 0.0)
        saving = planner.saving(_moves_of(trial, planner))
        return replace(cost, estimate=planner.cost - saving, unit=counting.UNIT, is_timed=False)

    def _account(self, best: _Trial) -> Quantization:
        unit, planner, choices = self._cost(best).unit, self._planner, []
        candidates = [
            Candidate(t.candidate.label, self._cost(t).estimate or 0, _sqnr_db(t), True, t is best)
            for t in self._search.trials
            if not t.error
        ]
        if planner:
            floor, cost = noise_of(_sqnr_db(self._start)), self._cost(self._start).estimate or 0
            mixes = (planner.best(noise_of(self._budget_db + offset)) for offset in _PLOTTED_DB)
            for moves in filter(None, dict.fromkeys(mixes)):
                figure = decibels(floor + sum(move.noise for move in moves))
                candidates += [
                    Candidate(f"{len(moves)} moves", cost - planner.saving(moves), figure)
                ]
            choices = searched(planner, _moves_of(best, planner), unit)
        return Quantization(AUTO, tuple(choices), tuple(candidates), unit, self._budget_db)


def _moves_of(trial: _Trial, planner: Planner) -> tuple[Move, ...]:
    if planner.is_wide and trial.candidate.label == INT8:
        return tuple(move for move in planner.moves if move.levels is None)
    return trial.candidate.moves


def _sqnr_db(trial: _Trial) -> float:
    cost = trial.result.report.cost
    assert cost and cost.sqnr_db is not None  # With a budget, what cannot be measured fails.
    return cost.sqnr_db


def _end_early(error: Exception) -> None:
    """What has been found so far meets the budget."""
    if isinstance(error, PassError):
        raise error
    warn(f"The search for a faster mix ended early ({describe(error)}).")
