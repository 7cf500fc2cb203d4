"""One model and its data, lowered and measured with one quantizer or another."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from torch.export import ExportedProgram

from et_passkit.accuracy.execution import DELEGATE
from et_passkit.api.compiling import Compiler, Lowering
from et_passkit.api.leftovers import cpu_nodes
from et_passkit.api.plan import Plan
from et_passkit.api.validating import Measurement, Validation
from et_passkit.engine.program import Program
from et_passkit.quantization.calibration import Call
from et_passkit.reporting.progress import Progress
from et_passkit.reporting.records import Cost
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
    compile_config: EdgeCompileConfig | None
    generate_etrecord: bool
    progress: Progress

    def attempt(self, quantizer: Any, estimates: bool) -> Attempt:
        compiler = Compiler(self.plan, quantizer, self.compile_config, self.generate_etrecord)
        lowerings = []

        def compile_() -> EdgeProgramManager:
            lowerings.append(
                compiler.lower(self.program, self.example, self.calibration, self.dynamic_shapes)
            )
            return lowerings[-1].edge

        _, estimate = compiler.toolchain.estimate(compile_) if estimates else (compile_(), None)
        measured = self.validation.measure(lowerings[-1], self.progress)
        return Attempt(compiler, lowerings[-1], estimate, measured)
