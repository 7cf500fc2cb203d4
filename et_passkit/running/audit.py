"""Verify the passes that a backend runs itself, from checkpoints between them.

The passes run in their own managers on the real program, so an audit that finds nothing changes
nothing. Only copies are run.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import importlib_metadata
import torch
from torch.export import ExportedProgram

from et_passkit.contracts.errors import VerificationError, describe, warn
from et_passkit.contracts.internal import Internal, intercepted
from et_passkit.contracts.spec import PassSpec, Scope, Stage
from et_passkit.contracts.step import Step
from et_passkit.engine import values
from et_passkit.engine.comparison import Difference, same_program
from et_passkit.engine.foreign import Sandbox
from et_passkit.engine.ops import value
from et_passkit.engine.program import Program
from et_passkit.planning.schedule import Schedule
from et_passkit.reporting.records import PassRecord, Verdict
from et_passkit.running.checkpoints import ModuleCheckpoint, ProgramCheckpoint
from et_passkit.running.runner import Inputs, with_difference
from et_passkit.toolchain.base import Toolchain
from et_passkit.verification.change import Change
from et_passkit.verification.comparison import Mismatch, WrongValues
from et_passkit.verification.dynamic_sizes import DynamicSizes
from et_passkit.verification.evaluator import Kernel, Semantics
from et_passkit.verification.lockstep import compare_in_lockstep
from et_passkit.verification.samples import example_values, input_mismatch, vary
from et_passkit.verification.verifier import Verifier


@contextmanager
def auditing(schedule: Schedule, toolchain: Toolchain, inputs: Inputs) -> Iterator[None]:
    """Audit what the toolchain's backend does meanwhile, if the plan asks for it."""
    if not schedule.settings.audit:
        yield
        return
    with ExitStack() as patches:
        audit = Audit(schedule, inputs, patches)
        toolchain.audit(audit)
        try:
            yield
        except Exception:
            if audit.error:  # Every pass manager on the way has wrapped it in an error of its own.
                raise audit.error from None
            raise
    if not audit.has_looked:
        audit.admit("the backend ran none, or the plugin's Toolchain.audit does not show them")


class Audit:
    """The `Auditor` of one lowering.

    Attributes:
        is_quantized: Whether any graph so far was. Later ones may hold that only in annotations.
    """

    def __init__(self, schedule: Schedule, inputs: Inputs, patches: ExitStack) -> None:
        self.schedule, self.inputs, self._patches = schedule, inputs, patches
        self.error: VerificationError | None = None
        self.has_looked = self.is_quantized = False

    def wrap(self, internal: Internal, around: Callable[..., Any]) -> None:
        self._patches.enter_context(internal.wrapped(around))

    def intercept(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        if name in vars(owner):
            self._patches.enter_context(intercepted(owner, name, around))
        else:
            self.admit(f"this version of the backend has no {owner.__name__}.{name} to watch")

    def interleave(
        self,
        passes: Sequence[Any],
        stage: Stage,
        scope: Scope = "program",
        *,
        program: ExportedProgram | None = None,
        takes_programs: bool = False,
        can_roll_back: bool = True,
        kernel: Kernel | None = None,
    ) -> list[Any]:
        trail = _Trail(self, stage, scope, Semantics((kernel,) if kernel else ()), can_roll_back)

        def checkpoint(graph_pass: Any) -> Any:
            look = functools.partial(trail.look, graph_pass)
            return ProgramCheckpoint(look) if takes_programs else ModuleCheckpoint(look, program)

        return [checkpoint(None), *(item for one in passes for item in (one, checkpoint(one)))]

    def admit(self, reason: str) -> None:
        """Report that some of the backend's passes were not seen."""
        self.has_looked = True
        step = self.announce(self.admit, "post_quant", "backend")
        verdict = Verdict("unchecked", reason)
        self.tell(PassRecord("the backend's passes", "", step.stage, "delegate", verdict))

    def announce(self, graph_pass: Any, stage: Stage, name: str) -> Step:
        spec = PassSpec(
            ".".join(
                re.sub(r"\W", "_", part) for part in (self.schedule.catalog.context.target, name)
            ),
            graph_pass,
            assumes_finite=True,
        )
        step = Step(spec, stage, *_distribution(graph_pass.__module__.partition(".")[0]))
        for observer in self.schedule.settings.observers:
            observer.before_pass(step)
        return step

    def tell(self, record: PassRecord, error: VerificationError | None = None) -> None:
        record = replace(record, is_audited=True)
        for observer in self.schedule.settings.observers:
            if error:
                observer.pass_failed(record, error)
            else:
                observer.after_pass(record)


@dataclass
class _Trail:
    """One run of one pass manager. ``latest`` is a copy of what its last pass left."""

    audit: Audit
    stage: Stage
    scope: Scope
    semantics: Semantics
    can_roll_back: bool
    latest: Program | None = None
    left_at: float = 0.0

    def look(self, graph_pass: Any, present: Callable[[], Any]) -> Program | None:
        """Check the pass that has just run. Gives the program to go back to, if it must."""
        self.audit.has_looked = True
        seconds = time.perf_counter() - self.left_at
        try:
            if graph_pass is not None:
                return self._check(inspect.unwrap(graph_pass), present, seconds)
            with contextlib.suppress(Exception):  # The first pass's record will say so.
                self.latest = self._copy(Program(present(), self.scope))
            return None
        finally:
            self.left_at = time.perf_counter()

    def _check(self, graph_pass: Any, present: Callable[[], Any], seconds: float) -> Program | None:
        name = graph_pass.__name__ if inspect.isroutine(graph_pass) else type(graph_pass).__name__
        step, before = self.audit.announce(graph_pass, self.stage, name), self.latest
        record = PassRecord(name, step.owner, self.stage, self.scope, Verdict("unchanged"), seconds)
        started = time.perf_counter()
        try:
            after = Program(present(), self.scope)
            if before is None or not same_program(before, after):
                self.latest = None
                self.latest = self._copy(after)
                if before is None:
                    raise ValueError("the program before it could not be copied")
                difference = Difference.between(before, self.latest)
                record = with_difference(record, difference)
                record = replace(record, verdict=self._verdict(Change(difference, step.spec)))
        except Mismatch as cause:
            return self._fail(step, record, before, cause)
        except Exception as error:  # Between a backend's passes, a program need not be valid.
            record = replace(record, verdict=Verdict("unchecked", describe(error)))
        self.audit.tell(replace(record, verify_seconds=time.perf_counter() - started))
        return None

    def _copy(self, program: Program) -> Program:
        twin = Sandbox(program).program
        if twin.exported is None:
            with contextlib.suppress(Exception):  # Only the stricter of two checks needs them.
                values.fill_missing(twin)
        self.audit.is_quantized |= twin.is_quantized
        return twin

    def _verdict(self, change: Change) -> Verdict:
        """Our own verifier has the harder probes, and is too strict to have the last word."""
        before, after = change.difference.before, change.difference.after
        fakes, inputs = [value(node) for node in before.user_inputs()], self.audit.inputs
        is_given = inputs and self.scope == "program" and not input_mismatch(inputs, fakes)
        example, doubt = example_values(before, inputs if is_given else None), None
        if not self.audit.is_quantized:
            try:
                if (
                    verdict := Verifier(example, self.semantics).check(change)
                ).status == "verified":
                    return verdict
            except Mismatch as mismatch:
                doubt = mismatch if isinstance(mismatch, WrongValues) else None
        sizes, generator = DynamicSizes(before, example).example, torch.Generator().manual_seed(0)
        varied = [
            vary(*pair, sizes, 1.0, True, generator) for pair in zip(example, fakes, strict=True)
        ]
        try:
            verdict = compare_in_lockstep(before, after, self.semantics, [example, varied])
        except Mismatch as mismatch:
            raise doubt or mismatch from None
        if doubt and verdict.status == "verified":
            return Verdict("unchecked", f"{verdict.detail}, but {doubt}")
        return verdict

    def _fail(
        self, step: Step, record: PassRecord, before: Program | None, cause: Mismatch
    ) -> Program | None:
        goes_on = self.audit.schedule.settings.on_failure == "rollback"
        rolls_back = goes_on and self.can_roll_back
        what = f"changed the program's meaning: {str(cause).rstrip('.')}"
        if not cause.node and (hunk := next((h for h in record.hunks if h.location), None)):
            what += f". Its first change is at {hunk.location}"
        if rolls_back:
            advice = "It was rolled back."
        elif goes_on:
            advice = "The backend cannot do without it, so the result may be wrong."
        else:
            advice = "Write that part of the model in another way, or try on_failure='rollback'."
        message = f"The backend's pass {record.name} of {step.owner} {what}. {advice}"
        error = VerificationError(message, record.name, step.distribution)
        error.node = cause.node.name if cause.node else None
        verdict = Verdict("rolled back" if rolls_back else "failed", what)
        self.audit.tell(replace(record, verdict=verdict), error)
        if not goes_on:
            self.audit.error = error
            raise error
        warn(message)
        if not rolls_back or before is None:
            return None
        self.latest = before
        return Sandbox(before).program


@functools.cache
def _distribution(package: str) -> tuple[str, str]:
    try:
        found = importlib_metadata.distribution(package)
    except importlib_metadata.PackageNotFoundError:
        return package, ""
    return found.name, found.version
