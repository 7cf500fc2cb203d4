"""Run each stage of a schedule on the kind of object that ExecuTorch has at that stage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import GraphModule

from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import EDGE_STAGES, Stage
from et_passkit.contracts.step import Step
from et_passkit.engine import forks, internals
from et_passkit.engine.ops import operator_named
from et_passkit.engine.process import contained
from et_passkit.engine.program import Program
from et_passkit.planning.schedule import Schedule
from et_passkit.running.missed_passes import warn_about_missed_passes
from et_passkit.running.runner import Inputs, Runner


class EdgePasses(ExportedProgramPassBase):
    """Some stages of a plan as one pass, because ``transform`` recompiles after each.

    Attributes:
        snapshots: If given, it gets copies of the program before and after a change.
    """

    snapshots: list[Program] | None = None

    def __init__(self, schedule: Schedule, stages: Sequence[Stage], inputs: Inputs = None) -> None:
        self._schedule = schedule
        self._stages = stages
        self._inputs = inputs

    @contained
    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        given = Program(exported_program)
        result = Runner(self._schedule, given, self._inputs).run(
            self._schedule.select(self._stages)
        )
        if self.snapshots is not None and result is not given:
            self.snapshots[:] = forks.fork(given), forks.fork(result)
        return ExportedProgramPassResult(result.source, result is not given)


@contained
def pre_quant(schedule: Schedule, captured: Any, inputs: Inputs) -> Any:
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
    result = Runner(schedule, given, inputs).run(pre_quant_steps(schedule, given))
    if _is_too_late(schedule, given):
        warn_about_missed_passes(schedule, result, schedule.select(["pre_quant"]))
    return _private(result, given)


def pre_quant_steps(schedule: Schedule, program: Program) -> list[Step]:
    """On a quantized graph, only the passes that know about q/dq, as all do that run on edge."""
    steps = schedule.select(["pre_quant"])
    on_edge = {step.name for step in schedule.catalog.steps if step.stage in EDGE_STAGES}
    return (
        [step for step in steps if step.name in on_edge or step.spec.takes_quantized]
        if _is_too_late(schedule, program)
        else steps
    )


def _is_too_late(schedule: Schedule, program: Program) -> bool:
    return program.is_quantized and not schedule.settings.ignores_quantization


def compile_config(schedule: Schedule, base: EdgeCompileConfig | None) -> EdgeCompileConfig:
    emitted = (operator_named(name) for step in schedule.steps for name in step.spec.emits)
    return internals.admitting_config(base or EdgeCompileConfig(), emitted)


@contained
def transform(schedule: Schedule, edge: EdgeProgramManager, inputs: Inputs) -> EdgeProgramManager:
    if not isinstance(edge, EdgeProgramManager):
        raise PasskitError(
            f"transform takes an EdgeProgramManager, not a {type(edge).__name__}. "
            "Make one with executorch.exir.to_edge."
        )
    with our_errors_unwrapped():
        passes = [EdgePasses(schedule, EDGE_STAGES, inputs)]
        return edge.transform(passes, compile_config(schedule, edge.compile_config))


@contained
def preprocess(schedule: Schedule, program: ExportedProgram, inputs: Inputs) -> ExportedProgram:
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
    return _private(
        Runner(schedule, given, inputs).run(schedule.select(EDGE_STAGES, "delegate")), given
    )


def _private(result: Program, given: Program) -> Any:
    """Always a copy, since quantizers and backends go on to change what they are given."""
    return forks.runnable_copy(given.source) if result is given else result.source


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
