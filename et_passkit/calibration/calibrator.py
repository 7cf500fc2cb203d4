"""Take a program through PT2E, with the plan's calibrated passes between the steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram

from et_passkit.calibration.runner import CalibratedRunner
from et_passkit.contracts.spec import Calibrated
from et_passkit.data.calls import Call
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import operand
from et_passkit.engine.program import Program
from et_passkit.engine.values import dynamic_shapes_of
from et_passkit.planning.schedule import Schedule
from et_passkit.quantization.layers import is_dequantize, is_quantize
from et_passkit.quantization.pt2e import Pt2e, tensors_of, with_tensors
from et_passkit.quantization.scheme import Scheme


@dataclass(frozen=True)
class Calibrator:
    """``scheme`` is what the quantizer was made from, unless it is the user's."""

    schedule: Schedule
    pt2e: Pt2e
    example: Call
    batches: Sequence[Call]
    scheme: Scheme | None = None

    def calibrate(self, program: ExportedProgram) -> Program:
        """A module whose observers have seen the data."""
        # With its guards, the module holds a call_module that some vendors' passes reject.
        floats = self._run("float", Program(program.module(check_guards=False)), {})
        return self.pt2e.observed(floats, self.batches)

    def quantize(
        self, source: ExportedProgram, observed: Program, dynamic_shapes: Any = None
    ) -> tuple[ExportedProgram, Program]:
        """The quantized program, and the same graph with each float weight behind its quantize."""
        converted = self.pt2e.converted(self._run("observed", observed, {}))
        floats = _without_scales(converted)
        converted = self._run("quantized", converted, floats)
        first = tensors_of(Program(source))
        state = {name: first[name] for name in first.keys() & converted.mutated}
        unfolded = with_tensors(converted, floats | state)
        if dynamic_shapes is None:
            dynamic_shapes = dynamic_shapes_of(Program(source), pytree.tree_leaves(self.example))
        return self.pt2e.exported(converted, state, self.example, dynamic_shapes), unfolded

    def _run(self, graph: Calibrated, program: Program, floats: dict[str, Any]) -> Program:
        steps = [step for step in self.schedule.steps if step.spec.calibrated == graph]
        given = self.pt2e, self.scheme, self.batches, floats
        return CalibratedRunner(self.schedule, program, self.example, *given).run(steps)


def _without_scales(converted: Program) -> dict[str, Any]:
    """The model's own fixed tensors."""
    rounding = (node for node in converted.graph.nodes if is_quantize(node) or is_dequantize(node))
    scales = {s.target for node in rounding for s in node.all_input_nodes if s is not operand(node)}
    tensors = tensors_of(converted)
    return {name: tensors[name] for name in tensors.keys() - scales - converted.mutated}
