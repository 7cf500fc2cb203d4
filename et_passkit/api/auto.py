"""``quantizer="auto"``: the cheapest mix of precisions that meets a budget on the simulator.

The first lowering is in one preset. It gives each layer's cost and the backend's own noise. Mixes
are then tried on the fake-quantized graph, and the other lowerings confirm the best.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace

from et_passkit.accuracy.metrics import worst_db
from et_passkit.api.attempts import Attempt, Job
from et_passkit.api.plan import pipeline_of
from et_passkit.contracts.errors import PassError, PasskitWarning, describe
from et_passkit.contracts.spec import AUTO, INT8
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.precision import counting
from et_passkit.precision.explaining import searched
from et_passkit.precision.moves import Move
from et_passkit.precision.planner import Planner
from et_passkit.quantization.calibration import Call
from et_passkit.quantization.pt2e import Quantized
from et_passkit.quantization.scheme import Scheme
from et_passkit.reporting.quantization import Candidate, Quantization
from et_passkit.reporting.records import PassRecord
from et_passkit.verification.evaluator import CannotRun
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.noise import decibels, noise_of

_MOST_LOWERINGS = 3
_MARGIN_DB = 0.3  # A mix aims this far above the budget, because the backend rounds otherwise.
_LAST_MARGIN_DB = 0.7  # No lowering is left to mend a miss.
_DOUBT_DB = 0.5  # This near the budget when fake-quantized, plain int8 is worth a lowering.
_LEAST_GAIN = 0.01  # The share of the cost for which another lowering is made.
_PLOTTED_DB = range(-9, 19, 3)  # Other budgets, from the one given, whose mixes are predicted.
_USERS_FRAME = 7


@dataclass(frozen=True)
class _Trial:
    """A lowering. ``records`` are what its passes would add to the report."""

    label: str
    scheme: Scheme
    attempt: Attempt
    records: list[PassRecord]
    moves: tuple[Move, ...] = ()

    @property
    def sqnr_db(self) -> float:
        accuracy = self.attempt.measured.accuracy
        return accuracy.sqnr_db if accuracy else -math.inf


class Search:
    """``int8`` is the scheme with the user's overrides, and ``calibration`` the job's, checked."""

    def __init__(self, job: Job, int8: Scheme, calibration: list[Call], budget_db: float) -> None:
        self._job, self._int8, self._budget_db = job, int8, budget_db
        self._calibration = [pytree.tree_leaves(call) for call in calibration]
        self._validation = job.validation.batches(calibration[0])
        self._target = pipeline_of(job.plan).catalog.target
        self._trials: list[_Trial] = []
        self._planner: Planner | None = None

    def run(self) -> tuple[Attempt, Quantization, Scheme]:
        """The cheapest attempt that meets the budget, or else the most accurate."""
        name, start = self._target.wide_preset, None
        wide = replace(self._int8, default=name) if name else None
        trial_run = self._job.in_int8(self._int8, wide.default) if wide else None
        if not trial_run or self._fake_quantized_db(trial_run) >= self._budget_db - _DOUBT_DB:
            start = self._lower(INT8, self._int8)
            unfolded = start.attempt.lowering.snapshots.unfolded
            if unfolded and self._meets_budget(start):
                self._narrow(start, self._int8, unfolded)
        if wide and trial_run and (start is None or -math.inf < start.sqnr_db < self._budget_db):
            start = self._lower(wide.default, wide)
            if self._meets_budget(start):
                self._narrow(start, wide, trial_run.unfolded)
        assert start is not None
        good = list(filter(self._meets_budget, self._trials))
        best = min(good, key=self._rank) if good else max(self._trials, key=lambda t: t.sqnr_db)
        self._job.plan.report.passes += best.records
        return best.attempt, self._account(start, best), best.scheme

    def _narrow(self, start: _Trial, scheme: Scheme, unfolded: Program) -> None:
        estimate = start.attempt.estimate
        costs = [cost for cost in estimate.operators if not cost.is_guessed] if estimate else []
        try:
            self._planner = planner = Planner(
                *(scheme, unfolded, self._calibration, self._validation, costs),
                widens=self._target.widens_results,
                progress=self._job.progress,
            )
            self._confirm(planner, start)
        except PassError:
            raise
        except Exception as error:  # What has been found so far meets the budget.
            message = f"The search for a faster mix ended early ({describe(error)})."
            warnings.warn(message, PasskitWarning, stacklevel=_USERS_FRAME)

    def _confirm(self, planner: Planner, start: _Trial) -> None:
        """Lower the best mixes. Each result corrects the prediction for the next."""
        # The backend's and the wide layers' noise, which the preview lacks.
        unseen = noise_of(start.sqnr_db) - planner.noise(())
        margin, factor, best = _MARGIN_DB, 1.0, start
        while len(self._trials) < _MOST_LOWERINGS:
            if len(self._trials) == _MOST_LOWERINGS - 1 and best is start:
                margin = _LAST_MARGIN_DB
            moves = planner.within(noise_of(self._budget_db + margin) / factor - unseen)
            gain = planner.saving(moves) - planner.saving(best.moves)
            if gain < _LEAST_GAIN * planner.cost or any(t.moves == moves for t in self._trials):
                return
            number = sum(bool(trial.moves) for trial in self._trials) + 1
            trial = self._lower(f"mix {number}", planner.scheme(moves), moves)
            factor = noise_of(trial.sqnr_db) / (planner.noise(moves) + unseen)
            best = trial if self._meets_budget(trial) else best

    def _lower(self, label: str, scheme: Scheme, moves: tuple[Move, ...] = ()) -> _Trial:
        self._job.progress(f"Lowering {label}", len(self._trials), _MOST_LOWERINGS)
        records = self._job.plan.report.passes
        before = len(records)
        attempt = self._job.attempt(scheme, estimates=True)
        self._trials.append(_Trial(label, scheme, attempt, records[before:], moves))
        del records[before:]
        return self._trials[-1]

    def _fake_quantized_db(self, quantized: Quantized) -> float:
        runs = (Eager(Program(program)) for program in (self._job.program, quantized.program))
        try:
            return worst_db(*([run(batch) for batch in self._validation] for run in runs))
        except CannotRun:  # The lowering will say why nothing can be measured.
            return math.inf

    def _meets_budget(self, trial: _Trial) -> bool:
        return trial.sqnr_db >= self._budget_db

    def _rank(self, trial: _Trial) -> tuple[int, float]:
        """No estimate counts the operators on the CPU."""
        return trial.attempt.cost.cpu_operators, self._cost(trial)

    @property
    def _is_counted(self) -> bool:
        """Whether costs are our count. A figure that is not by operator may not be of time."""
        estimates = (trial.attempt.estimate for trial in self._trials)
        return bool(self._planner) and not all(e and e.operators for e in estimates)

    def _cost(self, trial: _Trial) -> float:
        if self._planner and self._is_counted:
            is_plain_int8 = self._planner.is_wide and trial.label == INT8
            narrowing = [move for move in self._planner.moves if move.levels is None]
            moves = narrowing if is_plain_int8 else trial.moves
            return self._planner.cost - self._planner.saving(moves)
        return trial.attempt.estimate.value if trial.attempt.estimate else 0.0

    def _account(self, start: _Trial, best: _Trial) -> Quantization:
        estimate, planner = best.attempt.estimate, self._planner
        unit = counting.UNIT if self._is_counted else estimate.unit if estimate else ""
        candidates = [
            Candidate(trial.label, self._cost(trial), trial.sqnr_db, True, trial is best)
            for trial in self._trials
            if trial.attempt.measured.accuracy
        ]
        if planner is None:
            return Quantization(AUTO, (), tuple(candidates), unit, self._budget_db)
        floor = noise_of(start.sqnr_db)
        mixes = (planner.best(noise_of(self._budget_db + offset)) for offset in _PLOTTED_DB)
        for moves in dict.fromkeys(mixes):
            cost = self._cost(start) - planner.saving(moves)
            figure = decibels(floor + sum(move.noise for move in moves))
            candidates += [Candidate(f"{len(moves)} moves", cost, figure)] if moves else []
        choices = searched(planner, best.moves, unit)
        return Quantization(AUTO, tuple(choices), tuple(candidates), unit, self._budget_db)
