"""One model and its data, lowered and measured with one quantizer or another."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram

from et_passkit.accuracy.execution import DELEGATE
from et_passkit.api.compiling import Compiler, Lowering, Output
from et_passkit.api.leftovers import cpu_nodes
from et_passkit.api.plan import Plan, pipeline_of
from et_passkit.api.validating import Measurement, Validation
from et_passkit.contracts.spec import INT8
from et_passkit.engine.program import Program
from et_passkit.quantization.calibration import Call
from et_passkit.quantization.pt2e import Quantized
from et_passkit.quantization.scheme import Scheme
from et_passkit.reporting.progress import Progress
from et_passkit.reporting.records import Cost
from et_passkit.running import stages
from et_passkit.toolchain import Estimate


@dataclass(frozen=True)
class Attempt:
    compiler: Compiler
    lowering: Lowering
    estimate: Estimate | None
    measured: Measurement

    @property
    def cost(self) -> Cost:
        program, estimate = self.lowering.edge.exported_program(), self.estimate
        accuracy = self.measured.accuracy
        cost = Cost(len(Program(program).find({DELEGATE})), len(cpu_nodes(program)))
        if estimate:
            cost = replace(
                cost, estimate=estimate.value, unit=estimate.unit, sram_kib=estimate.sram_kib
            )
        return replace(cost, sqnr_db=accuracy.sqnr_db if accuracy else None)


@dataclass(frozen=True)
class Job:
    """The arguments of `lower` that every attempt shares."""

    plan: Plan
    program: ExportedProgram
    example: Call
    calibration: Iterable[Any] | None
    validation: Validation
    dynamic_shapes: Any
    output: Output
    progress: Progress

    def attempt(self, quantizer: Any, estimates: bool) -> Attempt:
        compiler = Compiler(self.plan, quantizer, self.output)
        lowerings = []

        def compile_() -> EdgeProgramManager:
            lowerings.append(
                compiler.lower(self.program, self.example, self.calibration, self.dynamic_shapes)
            )
            return lowerings[-1].edge

        estimates |= compiler.toolchain.always_estimates
        _, estimate = compiler.toolchain.estimate(compile_) if estimates else (compile_(), None)
        measured = self.validation.measure(lowerings[-1], self.progress)
        return Attempt(compiler, lowerings[-1], estimate, measured)

    def in_int8(self, int8: Scheme, default: str) -> Quantized:
        """The graph of a preset's passes, in int8. Only a lowering verifies and reports."""
        self.progress("Calibrating", 0, 1)
        pipeline = pipeline_of(Compiler(self.plan, replace(int8, default=default)).plan)
        quiet = replace(pipeline, settings=replace(pipeline.settings, verify=False, observers=()))
        rewritten = stages.pre_quant(quiet, self.program, None)
        data = self.example, self.calibration, self.dynamic_shapes
        return Compiler(self.plan, int8).quantized(rewritten, *data, shares_scales=default == INT8)
