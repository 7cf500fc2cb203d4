"""`plan`: choose and order the passes for a target. torch is imported only to run them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from et_passkit.api.report import Report
from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import EDGE_STAGES, Context, Preset, canonical_names
from et_passkit.contracts.step import Step
from et_passkit.planning.catalog import Catalog, catalog
from et_passkit.planning.ordering import order
from et_passkit.planning.pipeline import Pipeline, Settings
from et_passkit.planning.saved import Choices, SavedPlan
from et_passkit.planning.selection import Selection, select
from et_passkit.reporting.observer import Observer
from et_passkit.reporting.tables import format_table

if TYPE_CHECKING:
    from executorch.exir import EdgeCompileConfig, EdgeProgramManager
    from executorch.exir.pass_base import ExportedProgramPassBase
    from torch.export import ExportedProgram
    from torch.fx import GraphModule

Captured = TypeVar("Captured", "GraphModule", "ExportedProgram")
Inputs = Sequence[Any] | None


@dataclass
class Extras:
    """What only `lower` needs of a plan.

    Attributes:
        fallbacks: The targets whose partitioners take what the first one leaves.
        loaded: The file that the plan came from. Its choices are the defaults of `lower`.
        latest: The choices of the last lowering, or why they cannot be saved.
    """

    fallbacks: tuple[Plan, ...] = ()
    loaded: SavedPlan | None = None
    latest: Choices | str | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """The ordered passes for one target. Make one with `plan`.

    No method changes its argument. Where a method takes ``inputs``, verification starts from
    them instead of from the program's own examples.

    Attributes:
        steps: The passes that run, in order.
        report: What they did in every call of this plan so far.
    """

    _catalog: Catalog
    _settings: Settings
    steps: tuple[Step, ...]
    report: Report = field(default_factory=Report)
    _missed: set[str] = field(default_factory=set)
    _selection: Selection | None = None
    _extras: Extras = field(default_factory=Extras)

    def __post_init__(self) -> None:
        self.report.target, self.report.target_options = self.target, dict(self.context.options)

    @property
    def context(self) -> Context:
        return self._catalog.context

    @property
    def target(self) -> str:
        return self._catalog.name

    @property
    def off(self) -> tuple[Step, ...]:
        """The passes that serve the target and do not run."""
        running = {(step.stage, step.name) for step in self.steps}
        return tuple(s for s in self._catalog.steps if (s.stage, s.name) not in running)

    def pre_quant(self, x: Captured, inputs: Inputs = None) -> Captured:
        """Run the pre-quant passes on a captured module or an exported program."""
        from et_passkit.running import stages

        return stages.pre_quant(pipeline_of(self), x, inputs)

    def edge_passes(self, inputs: Inputs = None) -> list[ExportedProgramPassBase]:
        """The post-quant and layout passes, for ``edge.transform`` with `compile_config`."""
        from et_passkit.running import stages

        return [stages.EdgePasses(pipeline_of(self), EDGE_STAGES, inputs)]

    def compile_config(self, base: EdgeCompileConfig | None = None) -> EdgeCompileConfig:
        """A copy of ``base`` that admits the operators which the passes emit."""
        from et_passkit.running import stages

        return stages.compile_config(pipeline_of(self), base)

    def transform(self, edge: EdgeProgramManager, inputs: Inputs = None) -> EdgeProgramManager:
        """Run the edge passes on every method, under the manager's own config."""
        from et_passkit.running import stages

        return stages.transform(pipeline_of(self), edge, inputs)

    def preprocess(self, program: ExportedProgram, inputs: Inputs = None) -> ExportedProgram:
        """Run the edge passes in delegate scope, from a backend's ``preprocess``."""
        from et_passkit.running import stages

        return stages.preprocess(pipeline_of(self), program, inputs)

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
        return "\n".join([*lines, *(f"Skipped: {fault}" for fault in self._catalog.faults)])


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
        enable: Also run these.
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
    extras = Extras(tuple(plan(other, only=[]) for other in targets[1:]))
    steps = tuple(order(select(found, selection)))
    return Plan(found, settings, steps, _selection=selection, _extras=extras)


def for_presets(plan: Plan, presets: Iterable[Preset]) -> Plan:
    """A plan that also does what the presets need, and writes to the same report."""
    needy = [preset for preset in presets if preset.passes or preset.options]
    if not needy or plan._selection is None:
        return plan
    selection = functools.reduce(Selection.adding, needy, plan._selection)
    return replace(plan, steps=tuple(order(select(plan._catalog, selection))))


def pipeline_of(plan: Plan) -> Pipeline:
    """What the other layers need of a plan. It is no method, so that it stays out of the API."""
    settings = replace(plan._settings, observers=(plan.report, *plan._settings.observers))
    return Pipeline(plan._catalog, plan.steps, settings, plan._missed)


def extras_of(plan: Plan) -> Extras:
    return plan._extras


def selection_of(plan: Plan) -> Selection:
    return plan._selection or Selection()
