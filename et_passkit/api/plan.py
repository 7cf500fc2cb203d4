"""`plan`: choose and order the passes for a target. torch is imported only to run them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from et_passkit.contracts.errors import PassError, PasskitError
from et_passkit.contracts.spec import EDGE_STAGES, Context, canonical_names
from et_passkit.contracts.step import Step
from et_passkit.lowering.report import Report
from et_passkit.planning.catalog import catalog
from et_passkit.planning.saved import SavedPlan
from et_passkit.planning.schedule import Schedule, Settings
from et_passkit.planning.selection import Selection
from et_passkit.reporting.observer import Observer
from et_passkit.reporting.records import PassRecord
from et_passkit.reporting.tables import format_table

if TYPE_CHECKING:
    from executorch.exir import EdgeCompileConfig, EdgeProgramManager
    from executorch.exir.pass_base import ExportedProgramPassBase
    from torch.export import ExportedProgram
    from torch.fx import GraphModule

Captured = TypeVar("Captured", "GraphModule", "ExportedProgram")
Inputs = Sequence[Any] | None


@dataclass
class Journal(Observer):
    """What a plan has done.

    Attributes:
        is_taken: The report is a lowering's own, so nothing more may be added to it.
        saved: The choices of the latest lowering, or why they cannot be saved.
    """

    report: Report
    is_taken: bool = False
    saved: SavedPlan | str | None = None

    def for_lowering(self) -> Report:
        if self.is_taken or self.report.passes:
            self.report = Report(self.report.target, target_options=self.report.target_options)
        self.is_taken = True
        return self.report

    def before_pass(self, step: Step) -> None:
        if self.is_taken:
            self.for_lowering()
            self.is_taken = False

    def after_pass(self, record: PassRecord) -> None:
        self.report.after_pass(record)

    def pass_failed(self, record: PassRecord, error: PassError) -> None:
        self.report.pass_failed(record, error)


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """The ordered passes for one target. Make one with `plan`.

    No method changes its argument. Where a method takes ``inputs``, verification starts from
    them instead of from the program's own examples.
    """

    _targets: tuple[Schedule, ...]
    _loaded: SavedPlan | None = None

    @property
    def steps(self) -> tuple[Step, ...]:
        """The passes that run, in order."""
        return self._targets[0].steps

    @property
    def report(self) -> Report:
        """The latest lowering's, or what the passes did in the calls of this plan since."""
        return self._journal.report

    @property
    def context(self) -> Context:
        return self._targets[0].catalog.context

    @property
    def target(self) -> str:
        return self.context.name

    @property
    def off(self) -> tuple[Step, ...]:
        """The passes that serve the target and do not run."""
        running = {(step.stage, step.name) for step in self.steps}
        return tuple(s for s in self._targets[0].catalog.steps if (s.stage, s.name) not in running)

    @functools.cached_property
    def _journal(self) -> Journal:
        return Journal(Report(self.target, target_options=dict(self.context.options)))

    def pre_quant(self, x: Captured, inputs: Inputs = None) -> Captured:
        """Run the pre-quant passes on a captured module or an exported program."""
        from et_passkit.running import stages

        return stages.pre_quant(schedule_of(self), x, inputs)

    def edge_passes(self, inputs: Inputs = None) -> list[ExportedProgramPassBase]:
        """The post-quant and layout passes, for ``edge.transform`` with `compile_config`."""
        from et_passkit.running import stages

        return [stages.EdgePasses(schedule_of(self), EDGE_STAGES, inputs)]

    def compile_config(self, base: EdgeCompileConfig | None = None) -> EdgeCompileConfig:
        """A copy of ``base`` that admits the operators which the passes emit."""
        from et_passkit.running import stages

        return stages.compile_config(schedule_of(self), base)

    def transform(self, edge: EdgeProgramManager, inputs: Inputs = None) -> EdgeProgramManager:
        """Run the edge passes on every method, under the manager's own config."""
        from et_passkit.running import stages

        return stages.transform(schedule_of(self), edge, inputs)

    def preprocess(self, program: ExportedProgram, inputs: Inputs = None) -> ExportedProgram:
        """Run the edge passes in delegate scope, from a backend's ``preprocess``."""
        from et_passkit.running import stages

        return stages.preprocess(schedule_of(self), program, inputs)

    def __repr__(self) -> str:
        rows = [
            (step.stage, step.name, step.distribution, step.spec.summary, step.placement)
            for step in self.steps
        ]
        lines = [
            f"Plan for {self.target}",
            format_table(("stage", "pass", "owner", "summary", "position"), rows),
        ]
        if self.off:
            lines.append(f"Off: {', '.join(sorted({step.name for step in self.off}))}")
        faults = self._targets[0].catalog.faults
        return "\n".join([*lines, *(f"Skipped: {fault}" for fault in faults)])


def plan(
    target: str | Any,
    *,
    target_options: Mapping[str, Any] | None = None,
    only: Iterable[str] | None = None,
    enable: Iterable[str] = (),
    disable: Iterable[str] = (),
    verify: bool = True,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    on_failure: Literal["raise", "rollback"] = "raise",
    reproducers: str | PathLike[str] | None = None,
    observers: Iterable[Observer] = (),
    audit: bool = False,
) -> Plan:
    """Find the installed passes for a target, and order them.

    Args:
        target: ``"name"``, ``"name:chip"``, or a partitioner that a plugin recognises. In a
            list of them the first gives the passes, and `lower` offers the others what it leaves.
        target_options: The board's settings, which ``et-passkit options TARGET`` lists.
        only: Run these passes instead of the default ones.
        enable: Also run these. They may have been written for another target.
        disable: Do not run these.
        verify: Run the program before and after each pass that changes it, and compare.
        options: Options by pass name, as in ``{"acme.fuse": {"limit": 4}}``.
        on_failure: ``"rollback"`` undoes a failed pass with a warning, and goes on.
        reproducers: A folder in which each failure leaves a reproducer.
        observers: Told about each pass, as `Plan.report` is.
        audit: In `lower`, also verify each pass that the backend itself runs.
    """
    if on_failure not in ("raise", "rollback"):
        raise PasskitError(f"on_failure is {on_failure!r}. Use 'raise' or 'rollback'.")
    if not (targets := list(target) if isinstance(target, list | tuple) else [target]):
        raise PasskitError("The list of targets is empty. Give one, such as 'xnnpack'.")
    found = catalog(targets[0], target_options)
    named = None if only is None else canonical_names(only)
    selection = Selection(named, canonical_names(enable), canonical_names(disable), options or {})
    settings = Settings(verify, on_failure, reproducers, tuple(observers), audit=audit)
    fallbacks = (Schedule(catalog(other), Settings()) for other in targets[1:])
    return Plan((Schedule(found, settings).choosing(selection), *fallbacks))


# What the other layers need of a plan. These are no methods, so that they stay out of the API.


def schedule_of(plan: Plan) -> Schedule:
    """For a step that is run by hand, and goes into the plan's report."""
    return plan._targets[0].observed_by(plan._journal)


def targets_of(plan: Plan) -> tuple[Schedule, ...]:
    return plan._targets


def journal_of(plan: Plan) -> Journal:
    return plan._journal


def loaded_of(plan: Plan) -> SavedPlan | None:
    return plan._loaded


def stock_of(plan: Plan) -> tuple[Schedule, ...]:
    first, *others = plan._targets
    return first.with_settings(audit=False).choosing(Selection(only=())), *others
