"""One assertion for one pass on one model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir import to_edge
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit.api.plan import Plan, plan, targets_of
from et_passkit.contracts.errors import PassError
from et_passkit.contracts.spec import Context, PassSpec, Scope, Stage
from et_passkit.contracts.step import Step
from et_passkit.contracts.target import Target
from et_passkit.engine.program import Program
from et_passkit.planning.catalog import Catalog, catalog
from et_passkit.planning.ordering import order, require_spelled
from et_passkit.planning.parts import Parts
from et_passkit.planning.schedule import Schedule, Settings
from et_passkit.reporting.records import PassRecord
from et_passkit.testing.running import assert_same_meaning


@dataclass(frozen=True)
class Outcome:
    """The program after a pass, and the pass's record."""

    program: ExportedProgram
    record: PassRecord

    def find(self, *names: str) -> list[Node]:
        """The nodes with these operator names (see `op_name`), branches included."""
        return Program(self.program).find(names)

    @property
    def remarks(self) -> str:
        return "\n".join(map(str, self.record.remarks))


def plan_of(
    *specs: PassSpec, stage: Stage = "post_quant", target: str | None = None, **settings: Any
) -> Plan:
    """A plan of passes that need not be installed. Pre-quant ones run on a quantized graph too.

    With a ``target``, `lower` uses its toolchain and parts. ``settings`` are `plan`'s ``verify``,
    ``on_failure``, ``reproducers`` and ``observers``.
    """
    steps = tuple(Step(spec, stage, "this test", "") for spec in specs)
    context = Context(specs[0].namespace)
    found = catalog(target) if target else Catalog(context, Target(), (), Parts(context, Target()))
    require_spelled(steps, found := replace(found, steps=steps))
    own = Settings(**settings, ignores_quantization=True)
    return Plan((Schedule(found, own, tuple(order(steps))),))


def assert_pass(
    name: str | PassSpec,
    model: torch.nn.Module,
    inputs: Sequence[Any],
    *,
    fires: bool | None = True,
    target: str | None = None,
    stage: Stage | None = None,
    scope: Scope = "program",
    options: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    on_runtime: bool = True,
) -> Outcome:
    """Assert that a pass fires or not, is idempotent, and keeps a model's meaning.

    The meaning is checked by verification, then against the eager model, both as a module and on
    ExecuTorch's runtime. In delegate scope, and for a pass with a ``kernel``, only verification
    knows what the graph means.

    Args:
        name: An installed pass, or a spec.
        fires: Whether the pass must change the graph. None accepts both.
        target: Whose plan supplies the chip and options. By default the pass's namespace.
        stage: For an installed pass that is in several, by default its last. For a spec, by
            default ``"post_quant"``.
    """
    __tracebackhide__ = True
    alone = plan_alone(name, target, stage, options)
    (step,) = alone.steps
    if step.spec.seam or step.spec.calibrated:
        raise AssertionError(f"{step.name} needs its backend, or data. Test it through lower.")
    exported = torch.export.export(model, tuple(inputs), dynamic_shapes=dynamic_shapes)
    try:
        if step.stage == "pre_quant":
            program = alone.pre_quant(exported)
            alone.pre_quant(program)
            edge = to_edge(program) if on_runtime and not step.spec.kernel else None
        elif scope == "delegate":
            program, edge = alone.preprocess(to_edge(exported).exported_program()), None
            alone.preprocess(program)
        else:
            edge = alone.transform(to_edge(exported))
            program = edge.exported_program()
            alone.edge_passes()[0](program)
    except PassError as error:
        raise AssertionError(str(error)) from error

    first, second = alone.report.passes
    outcome = Outcome(program, first)
    if fires is not None and first.changed != fires:
        evidence = first.diff if first.changed else outcome.remarks
        raise AssertionError(f"{step.name} {'did not fire' if fires else 'fired'}\n{evidence}")
    if second.changed:
        raise AssertionError(f"{step.name} changes its own result again\n{second.diff}")
    if first.verdict.status == "unchecked":
        raise AssertionError(f"{step.name} could not be checked: {first.verdict.detail}")
    if scope == "program" and step.spec.kernel is None:
        for result in (program, edge) if on_runtime else (program,):
            assert_same_meaning(model, result, inputs, approximates=first.approximates or 0)
    return outcome


def plan_alone(name: str | PassSpec, target: str | None, stage: Stage | None, options: Any) -> Plan:
    if isinstance(name, PassSpec):
        spec = replace(
            name, options={**name.options, **(options or {})}, after=(), before=(), unless=()
        )
        return plan_of(spec, stage=stage or "post_quant")
    found = plan(target or name.partition(".")[0], only=[name], options={name: options or {}})
    steps = tuple(step for step in found.steps if stage in (None, step.stage))
    if not steps:
        raise AssertionError(f"{name} is not in the stage {stage}")
    return Plan((replace(targets_of(found)[0], steps=steps[-1:]),))
