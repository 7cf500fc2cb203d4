"""Run steps one after another: apply, detect the change, verify, tell the observers."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.export import ExportedProgram

from et_passkit.contracts.errors import PassError, UnfitModel, VerificationError, describe, warn
from et_passkit.contracts.spec import resolve
from et_passkit.contracts.step import Step
from et_passkit.engine import forks, values
from et_passkit.engine.comparison import Difference
from et_passkit.engine.program import Program
from et_passkit.planning.schedule import Schedule
from et_passkit.reporting.records import PassRecord, Verdict
from et_passkit.running.applying import Applied, apply, context_of
from et_passkit.running.reproducer import Reproducer
from et_passkit.running.weighing import Weigher
from et_passkit.verification.change import Change
from et_passkit.verification.codes import check_on_codes
from et_passkit.verification.comparison import Mismatch
from et_passkit.verification.evaluator import Kernel, Semantics
from et_passkit.verification.samples import example_values
from et_passkit.verification.verifier import Verifier

Inputs = Sequence[Any] | None


def with_difference(record: PassRecord, difference: Difference, rewrites: int = 0) -> PassRecord:
    """A pass that does not count its ``rewrites`` has one for each hunk."""
    added, removed = difference.operator_counts()
    hunks = tuple(difference.hunks())
    rewrites = rewrites or max(len(hunks), 1)
    return replace(record, rewrites=rewrites, added=added, removed=removed, hunks=hunks)


class Undone(Exception):
    """A change is right, and still not worth keeping. The argument is the `Remark` on why."""


@dataclass(frozen=True)
class Backend:
    """How the backend runs a program at one of its seams, and what it would cost there."""

    kernel: Kernel | None = None
    cost: Callable[[ExportedProgram], float] | None = None


class Runner:
    """Takes one program through some of a schedule's steps. That program is never changed.

    Attributes:
        modified: What the latest pass said about its change, if it was a foreign one that said so.
    """

    def __init__(
        self, schedule: Schedule, program: Program, inputs: Inputs, backend: Backend | None = None
    ) -> None:
        self._schedule = schedule
        self._settings = schedule.settings
        self._program = program
        self._inputs = inputs
        self._backend = backend
        self._weigher = Weigher(backend.cost) if backend and backend.cost else None
        self.modified: bool | None = None

    def run(self, steps: Sequence[Step]) -> Program:
        """Go on from the last result. That very program comes back if no pass changed it."""
        given = self._program
        if self._inputs is not None:
            _ = self._example  # Wrong inputs are an error whether or not a pass fires.
        if self._program.exported is None:
            self._program = forks.fork(self._program)
            values.fill_missing(self._program)
        for step in steps:
            self._run_step(step)
        if self._program is not given:
            forks.generate_code(self._program)
        return self._program

    @functools.cached_property
    def _example(self) -> tuple[Any, ...]:
        return example_values(self._program, self._inputs)

    @functools.cached_property
    def _semantics(self) -> Semantics:
        # A later pass describes how the earlier one's graph is run, so it comes first.
        specs = [s.spec for s in reversed(self._schedule.steps) if self._backend or not s.spec.seam]
        kernels = tuple(resolve(spec.kernel) for spec in specs if spec.kernel)
        if self._backend and self._backend.kernel:
            kernels += (self._backend.kernel,)
        in_delegate = self._program.scope == "delegate"
        meanings = tuple(resolve(spec.meaning) for spec in specs if spec.meaning and in_delegate)
        return Semantics(kernels, meanings)

    @functools.cached_property
    def _verifier(self) -> Verifier:
        return Verifier(self._example, self._semantics)

    def _run_step(self, step: Step) -> None:
        for observer in self._settings.observers:
            observer.before_pass(step)
        before = self._program
        record = PassRecord(step.name, step.owner, step.stage, before.scope, Verdict("unchanged"))
        started = time.perf_counter()
        try:
            applied, figures = self._apply(step)
        except UnfitModel:
            self._tell(record)
            raise
        except Exception as cause:
            return self._fail(step, record, PassError, f"failed: {describe(cause)}", cause)
        self.modified = applied.modified
        record = replace(record, seconds=time.perf_counter() - started, remarks=applied.remarks)
        unchanged = record

        if applied.program is not before:
            difference = Difference.between(before, applied.program)
            record = with_difference(record, difference, applied.rewrites)
            declared = {key: getattr(step.spec, key) for key in ("approximates", "assumes_finite")}
            record = replace(record, **declared)
            started = time.perf_counter()
            try:
                verdict = self._verify(step, difference)
            except Mismatch as cause:
                what = f"changed the program's meaning: {cause}"
                return self._fail(step, record, VerificationError, what, cause)
            except Undone as undone:
                record = replace(unchanged, remarks=(*record.remarks, *undone.args))
                return self._tell(replace(record, verify_seconds=time.perf_counter() - started))
            verdict = replace(verdict, detail="; ".join(filter(None, (verdict.detail, figures))))
            record = replace(record, verdict=verdict, verify_seconds=time.perf_counter() - started)
            self._program = applied.program
        return self._tell(record)

    def _tell(self, record: PassRecord) -> None:
        for observer in self._settings.observers:
            observer.after_pass(record)

    def _apply(self, step: Step) -> tuple[Applied, str]:
        """With the vendor's figures, if they decided what is kept."""
        attempt = functools.partial(apply, step, self._program, self._schedule.catalog.steps)
        if self._weigher and step.spec.tunable:
            return self._weigher.best(self._program, attempt)
        return attempt(), ""

    def _verify(self, step: Step, difference: Difference) -> Verdict:
        if not self._settings.verify:
            return Verdict("unchecked", "verification is off")
        with context_of(step):
            change = Change(difference, step.spec)
            if self._backend and self._backend.kernel:
                return check_on_codes(change, self._verifier, self._semantics, self._example)
            return self._verifier.check(change)

    def _fail(
        self, step: Step, record: PassRecord, kind: type[PassError], what: str, cause: Exception
    ) -> None:
        rollback = self._settings.on_failure == "rollback"
        summary = f"The pass {step.name} of {step.owner} {what.rstrip('.')}."
        advice = (
            "It was rolled back."
            if rollback
            else (
                f"Leave it out with disable=[{step.name!r}], and report it to {step.distribution}."
            )
        )
        error = kind(f"{summary} {advice}", step.name, step.distribution)
        if isinstance(error, VerificationError) and isinstance(cause, Mismatch) and cause.node:
            error.node = cause.node.name
        if self._settings.reproducers is not None:
            self._leave_reproducer(step, error)
        record = replace(record, verdict=Verdict("rolled back" if rollback else "failed", what))
        for observer in self._settings.observers:
            observer.pass_failed(record, error)
        if not rollback:
            raise error from (cause.__cause__ if isinstance(cause, Mismatch) else cause)
        warn(str(error))

    def _leave_reproducer(self, step: Step, error: PassError) -> None:
        assert self._settings.reproducers is not None
        try:
            reproducer = Reproducer.of(
                self._schedule, step.name, step.stage, self._program, self._example, str(error)
            )
            error.reproducer = reproducer.write_inside(self._settings.reproducers)
            note = f"A reproducer is in {error.reproducer}."
        except Exception as trouble:  # The pass's failure matters more than ours.
            note = f"No reproducer could be written ({describe(trouble)})."
        error.args = (f"{error} {note}",)
