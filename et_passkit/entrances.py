"""The ways in which a plan meets ExecuTorch's objects: the bodies of `Plan`'s methods."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import GraphModule

from et_passkit import late
from et_passkit.engine import internals
from et_passkit.engine.ops import operator_named
from et_passkit.engine.program import Program
from et_passkit.errors import PasskitError
from et_passkit.planning import EDGE_STAGES, Inputs, Plan
from et_passkit.runner import Runner
from et_passkit.spec import Stage
from et_passkit.step import Step


class EdgePasses(ExportedProgramPassBase):
    """Some stages of a plan as one pass, because ``transform`` recompiles after each."""

    def __init__(self, plan: Plan, stages: Sequence[Stage], inputs: Inputs = None) -> None:
        self._plan = plan
        self._stages = stages
        self._inputs = inputs

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        given = Program(exported_program)
        result = Runner(self._plan, given, self._inputs).run(self._plan._select(self._stages))
        return ExportedProgramPassResult(result.source, result is not given)


def pre_quant(plan: Plan, captured: Any, inputs: Inputs) -> Any:
    if not isinstance(captured, GraphModule | ExportedProgram):
        raise PasskitError(
            f"pre_quant takes an ExportedProgram or its module, not a {type(captured).__name__}. "
            "Capture the model with torch.export.export(model, inputs)."
        )
    given = Program(captured)
    if given.is_edge:
        raise PasskitError(
            "pre_quant takes an ATen graph, and this one is in the edge dialect. "
            "Call it before to_edge, or use transform."
        )
    result = Runner(plan, given, inputs).run(pre_quant_steps(plan, given))
    if given.is_quantized:
        late.warn_about_missed_passes(plan, result, plan._select(["pre_quant"]))
    return _private(result, given)


def pre_quant_steps(plan: Plan, program: Program) -> list[Step]:
    """On a quantized graph, only the passes that run on edge too: no other knows about q/dq."""
    steps = plan._select(["pre_quant"])
    versed = {step.name for step in (*plan.steps, *plan.off) if step.stage in EDGE_STAGES}
    return [step for step in steps if step.name in versed] if program.is_quantized else steps


def compile_config(plan: Plan, base: EdgeCompileConfig | None) -> EdgeCompileConfig:
    emitted = (operator_named(name) for step in plan.steps for name in step.spec.emits)
    return internals.admitting_config(base or EdgeCompileConfig(), emitted)


def transform(plan: Plan, edge: EdgeProgramManager, inputs: Inputs) -> EdgeProgramManager:
    if not isinstance(edge, EdgeProgramManager):
        raise PasskitError(
            f"transform takes an EdgeProgramManager, not a {type(edge).__name__}. "
            "Make one with executorch.exir.to_edge."
        )
    with our_errors_unwrapped():
        return edge.transform(plan.edge_passes(inputs), plan.compile_config(edge.compile_config))


def preprocess(plan: Plan, program: ExportedProgram, inputs: Inputs) -> ExportedProgram:
    if not isinstance(program, ExportedProgram):
        raise PasskitError(
            f"preprocess takes an edge ExportedProgram, not a {type(program).__name__}. "
            "Pass the program that the backend's preprocess receives."
        )
    if program.dialect == "TRAINING" and not Program(program).is_edge:
        raise PasskitError(
            "preprocess takes an edge program, and this one comes straight from torch.export. "
            "Pass to_edge(program).exported_program()."
        )
    given = Program(program, "delegate")
    return _private(Runner(plan, given, inputs).run(plan._select(EDGE_STAGES, "delegate")), given)


def _private(result: Program, given: Program) -> Any:
    """Always a copy, since quantizers and backends go on to change what they are given."""
    if result is given:
        result = given._fork()
        result._generate_code()
    return result.source


@contextmanager
def our_errors_unwrapped() -> Iterator[None]:
    """ExecuTorch wraps whatever a pass raises in a bare ``Exception``."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__
        if type(error) is Exception and isinstance(cause, PasskitError | Warning):
            raise cause from cause.__cause__
        raise
