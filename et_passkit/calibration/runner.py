"""Run calibrated passes: gather their statistics, apply each, and verify or measure its change."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from et_passkit.calibration.base import CalibratedPass, Calibration, Conditions
from et_passkit.calibration.referee import MOST_MEASURED, Referee
from et_passkit.calibration.statistics import Watch, gather
from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.step import Step
from et_passkit.data.calls import Call
from et_passkit.engine import Draft, Program, forks, values
from et_passkit.engine.comparison import Difference, same_program
from et_passkit.engine.internals import pytree
from et_passkit.planning.schedule import Schedule
from et_passkit.quantization.pt2e import Pt2e, with_own_observers
from et_passkit.reporting.records import Verdict
from et_passkit.running.applying import Applied, context_of
from et_passkit.running.runner import Runner, Undone
from et_passkit.verification.evaluator import CannotRun
from et_passkit.verification.noise import EXACT_DB


class CalibratedRunner(Runner):
    """For the passes on one graph, which must be private. They leave no reproducer."""

    def __init__(
        self,
        schedule: Schedule,
        program: Program,
        example: Call,
        pt2e: Pt2e,
        conditions: Conditions,
        batches: Sequence[Call],
        floats: Mapping[str, Any],
    ) -> None:
        inputs = pytree.tree_leaves(example)
        super().__init__(schedule.with_settings(reproducers=None), program, inputs)
        self._pt2e, self._conditions = pt2e, conditions
        self._batches, self._floats = batches, floats
        self._watched: dict[tuple[str, Program], tuple[CalibratedPass[Any], Watch]] = {}

    def run(self, steps: Sequence[Step]) -> Program:
        given, self._waiting = self._program, list(steps)
        if steps:
            values.fill_missing(given)
        while self._waiting:
            self._run_step(self._waiting.pop(0))
        if self._program is not given:
            forks.generate_code(self._program)
        return self._program

    def _apply(self, step: Step) -> tuple[Applied, str]:
        before = self._program
        self._pass, watch = self._watched.get((step.name, before)) or self._gather(step)
        if not watch.seen:
            return Applied(before), ""
        self._anchor, draft = min(watch.seen), Draft(before)
        if isinstance(watch.error, CannotRun):
            draft.remark(self._anchor, f"left as it was: {watch.error}")
            return Applied(before, remarks=tuple(draft.remarks)), ""
        if watch.error:
            raise watch.error
        is_observed = step.spec.calibrated == "observed"
        draft.program = with_own_observers(before) if is_observed else forks.fork(before)
        twins = dict(zip(before.nodes(), draft.program.nodes(), strict=True))
        with context_of(step):
            seen = {twins[node]: statistics for node, statistics in watch.seen.items()}
            self._pass.run(draft, seen, self._calibration(self._pass))
        forks.finish(draft.program, before)
        is_same = not draft.rewrites and same_program(before, draft.program)
        return Applied(
            before if is_same else draft.program, draft.rewrites, tuple(draft.remarks)
        ), ""

    def _gather(self, step: Step) -> tuple[CalibratedPass[Any], Watch]:
        """One stream serves this pass and those after it, for as long as the graph stays."""
        own = self._matched(step)
        if any(pytree.tree_leaves(list(own[1].seen.values()))):
            self._watched = {}
            for later in self._waiting:
                with contextlib.suppress(Exception):  # It will fail again, under its own name.
                    self._watched[later.name, self._program] = self._matched(later)
            watches = [watch for _, watch in (own, *self._watched.values()) if watch.seen]
            try:
                gather(self._program, watches, self._batches, self._floats)
            except CannotRun as error:
                own[1].error, self._watched = error, {}
        return own

    def _matched(self, step: Step) -> tuple[CalibratedPass[Any], Watch]:
        with context_of(step):
            if not isinstance(built := step.build(), CalibratedPass):
                raise PasskitError("its spec is calibrated, and it is no CalibratedPass")
            seen = built.match(self._program, self._calibration(built))
        return built, Watch(seen, built.learns_from)

    def _calibration(self, graph_pass: CalibratedPass[Any]) -> Calibration:
        def batches(count: int) -> list[list[Any]]:
            learned = filter(graph_pass.learns_from, range(len(self._batches)))
            return [pytree.tree_leaves(self._batches[k]) for k in itertools.islice(learned, count)]

        return Calibration(self._conditions, self._floats, batches)

    def _verify(self, step: Step, difference: Difference) -> Verdict:
        is_provable = step.spec.calibrated == "float" and self._pass.keeps_meaning
        if is_provable or not self._settings.verify:
            return super()._verify(step, difference)
        # Before the graph is quantized, a remedy may pay only with those that follow it.
        if step.spec.remedy and step.spec.calibrated != "quantized":
            return Verdict("verified")
        data = self._batches, self._conditions.feedback, self._pass.learns_from
        try:
            referee = Referee(difference.before, self._floats, *data)
        except CannotRun as error:
            return Verdict("unchecked", f"the model cannot be run: {error}")

        def sqnr_db(program: Program) -> float:
            try:
                return referee.sqnr_db(self._quantized(step, program))
            except Exception:  # An observer may refuse a range that the pass is there to mend.
                return -EXACT_DB

        old, new = sqnr_db(difference.before), sqnr_db(difference.after)
        figures = f"on {referee.data}, SQNR goes from {old:.1f} to {new:.1f} dB"
        if new < old - self._pass.allowed_loss_db - referee.chance_db:
            (draft := Draft(difference.before)).remark(self._anchor, f"left as it was: {figures}")
            raise Undone(*draft.remarks)
        return Verdict("verified" if new > -EXACT_DB else "unchecked", f"quantized, {figures}")

    def _quantized(self, step: Step, program: Program) -> Program:
        """What the vendor's remaining steps would make of it."""
        if step.spec.calibrated == "float":
            return self._pt2e.converted(self._pt2e.observed(program, self._batches[:MOST_MEASURED]))
        if step.spec.calibrated == "observed":
            return self._pt2e.converted(with_own_observers(program))
        return program
