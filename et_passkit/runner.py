"""Run steps one after another: apply, detect the change, verify, tell the observers."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from et_passkit.engine import internals, values
from et_passkit.engine.comparison import Difference, same_program
from et_passkit.engine.foreign import run_foreign
from et_passkit.engine.ops import operator_named
from et_passkit.engine.program import Program
from et_passkit.engine.rewrite import Draft, GraphPass
from et_passkit.errors import (
    PassError,
    PasskitWarning,
    VerificationError,
    describe,
    one_line,
)
from et_passkit.planning import Plan
from et_passkit.records import PassRecord, Verdict
from et_passkit.spec import resolve
from et_passkit.step import Step
from et_passkit.verification.samples import example_values
from et_passkit.verification.verifier import Mismatch, Verifier


def apply(step: Step, program: Program) -> Draft:
    """Run one pass, unverified. The draft holds the very same program if nothing changed."""
    graph_pass, draft = step.build(), Draft(program)
    with values.symbols_protected(program):
        if isinstance(graph_pass, GraphPass):
            graph_pass.run(draft)
        else:
            draft.program = run_foreign(graph_pass, program._fork())[0]
    if draft.program is program:
        return draft
    if isinstance(graph_pass, GraphPass):
        draft.program._settle()
    if not draft.rewrites and same_program(program, draft.program):
        draft.program = program
    elif draft.program.exported and step.spec.emits:
        internals.admit_operators(
            draft.program.exported, list(map(operator_named, step.spec.emits))
        )
    return draft


class Runner:
    """Takes one program through some of a plan's steps. That program is never changed."""

    def __init__(self, plan: Plan, program: Program, inputs: Sequence[Any] | None) -> None:
        self._plan = plan
        self._settings = plan._settings
        self._observers = (plan.report, *plan._settings.observers)
        self._program = program
        self._inputs = inputs

    def run(self, steps: Sequence[Step]) -> Program:
        """Go on from the last result. That very program comes back if no pass changed it."""
        given = self._program
        if self._inputs is not None:
            _ = self._example  # Wrong inputs are an error whether or not a pass fires.
        if self._program.exported is None:
            self._program = self._program._fork()
            values.fill_missing(self._program)
        for step in steps:
            self._run_step(step)
        if self._program is not given:
            self._program._generate_code()
        return self._program

    @functools.cached_property
    def _example(self) -> tuple[Any, ...]:
        return example_values(self._program, self._inputs)

    @functools.cached_property
    def _verifier(self) -> Verifier:
        # A later pass describes how the earlier one's graph is run, so its meaning comes first.
        stated = (step.spec.meaning for step in self._plan.steps[::-1] if step.spec.meaning)
        meanings = list(map(resolve, stated)) if self._program.scope == "delegate" else []
        return Verifier(self._example, meanings)

    def _run_step(self, step: Step) -> None:
        for observer in self._observers:
            observer.before_pass(step)
        before = self._program
        record = PassRecord(step.name, step.owner, step.stage, before.scope, Verdict("unchanged"))
        started = time.perf_counter()
        try:
            draft = apply(step, before)
        except Exception as cause:
            return self._fail(step, record, PassError, f"failed: {describe(cause)}", cause)
        record = replace(
            record, seconds=time.perf_counter() - started, remarks=tuple(draft.remarks)
        )

        if draft.program is not before:
            difference = Difference.between(before, draft.program)
            added, removed = difference.operator_counts()
            hunks = tuple(difference.hunks())
            rewrites = draft.rewrites or max(len(hunks), 1)
            record = replace(record, rewrites=rewrites, added=added, removed=removed, hunks=hunks)
            started = time.perf_counter()
            try:
                verdict = self._verify(step, difference)
            except Mismatch as cause:
                what = f"changed the program's meaning: {cause}"
                return self._fail(step, record, VerificationError, what, cause)
            record = replace(record, verdict=verdict, verify_seconds=time.perf_counter() - started)
            self._program = draft.program
        for observer in self._observers:
            observer.after_pass(record)
        return None

    def _verify(self, step: Step, difference: Difference) -> Verdict:
        if not self._settings.verify:
            return Verdict("unchecked", "verification is off")
        return self._verifier.check(difference, step.spec.changes_interface)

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
        for observer in self._observers:
            observer.pass_failed(record, error)
        if not rollback:
            raise error from (cause.__cause__ if isinstance(cause, Mismatch) else cause)
        warnings.warn(str(error), PasskitWarning, stacklevel=2)

    def _leave_reproducer(self, step: Step, error: PassError) -> None:
        from et_passkit.reproducer import Reproducer

        assert self._settings.reproducers is not None
        try:
            reproducer = Reproducer.of(self._plan, step, self._program, self._example, error)
            error.reproducer = reproducer.write_inside(self._settings.reproducers)
            note = f"A reproducer is in {error.reproducer}."
        except Exception as trouble:  # The pass's failure matters more than ours.
            note = f"No reproducer could be written ({one_line(trouble)})."
        error.args = (f"{error} {note}",)
