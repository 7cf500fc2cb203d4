"""Take a program through PT2E, with the plan's calibrated passes between the steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram

from et_passkit.calibration.base import Conditions
from et_passkit.calibration.referee import Referee
from et_passkit.calibration.remedies import Recording
from et_passkit.calibration.runner import CalibratedRunner
from et_passkit.calibration.weights import weights_of
from et_passkit.contracts.errors import PassError, describe
from et_passkit.contracts.spec import Calibrated
from et_passkit.contracts.step import Step
from et_passkit.data.calls import Call, is_held_out
from et_passkit.engine import values
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import operand
from et_passkit.engine.program import Program
from et_passkit.engine.values import dynamic_shapes_of
from et_passkit.planning.schedule import Schedule
from et_passkit.quantization.layers import is_qdq
from et_passkit.quantization.pt2e import Pt2e, tensors_of, with_tensors
from et_passkit.verification.evaluator import CannotRun

# From here on a model is left as its vendor quantizes it. State drifts further in a longer run.
_HEALTHY_DB, _HEALTHY_STREAM_DB = 25.0, 30.0
_LEAST_GAIN_DB = 1.0  # Beyond chance. Less is not worth other weights and other cycles.


@dataclass(frozen=True)
class Observed:
    """A ``module`` whose observers have seen the data, and the float graph that it came from."""

    floats: Program
    module: Program


@dataclass(frozen=True)
class _Converted:
    """``floats`` has the model's own fixed tensors, as they were before a pass rounded them."""

    program: Program
    floats: dict[str, Any]


@dataclass(frozen=True)
class Calibrator:
    schedule: Schedule
    pt2e: Pt2e
    example: Call
    batches: Sequence[Call]
    conditions: Conditions

    def calibrate(self, program: ExportedProgram) -> Observed:
        # With its guards, the module holds a call_module that some vendors' passes reject.
        module = Program(program.module(check_guards=False))
        floats = self._run(self.schedule, self._steps(are_remedies=False), "float", module)
        return Observed(floats, self.pt2e.observed(floats, self.batches))

    def quantize(
        self, source: ExportedProgram, observed: Observed, dynamic_shapes: Any = None
    ) -> tuple[ExportedProgram, Program]:
        """The quantized program, and the same graph with each float weight behind its quantize."""
        has_remedies = bool(self._steps(are_remedies=True))
        best = self._best(observed) if has_remedies else self._plain(self.schedule, observed)
        if settled := self.conditions.settled:
            values.fill_missing(best.program)
            settled.settle(weights_of(best.program, best.floats))
        first = tensors_of(Program(source))
        state = {name: first[name] for name in first.keys() & best.program.mutated}
        unfolded = with_tensors(best.program, best.floats | state)
        if dynamic_shapes is None:
            dynamic_shapes = dynamic_shapes_of(Program(source), pytree.tree_leaves(self.example))
        return self.pt2e.exported(best.program, state, self.example, dynamic_shapes), unfolded

    def _best(self, observed: Observed) -> _Converted:
        """The remedies are tried together, since one alone may do harm."""
        with Recording(self.schedule) as recording:
            plain = self._plain(recording.restarted(), observed)
            if not (self.conditions.scheme and any(map(is_held_out, range(len(self.batches))))):
                return plain
            try:
                data = self.batches, self.conditions.feedback, lambda k: not is_held_out(k)
                referee = Referee(observed.floats, {}, *data)
                old = referee.sqnr_db(plain.program)
            except CannotRun:  # The lowering will say why nothing can be measured.
                return plain
            if old >= (_HEALTHY_STREAM_DB if referee.is_stream else _HEALTHY_DB):
                return plain
            try:
                remedied = self._remedied(recording.restarted(), observed.floats)
                new = referee.sqnr_db(remedied.program) if recording.has_remedied else old
            except PassError:
                raise
            except Exception as error:
                recording.undo(f"the quantizer fails with the remedies ({describe(error)})")
                return plain
            figures = f"on {referee.data}, the remedies take SQNR from {old:.1f} to {new:.1f} dB"
            if new < old + _LEAST_GAIN_DB + referee.chance_db:
                recording.undo(figures)
                return plain
            recording.keep(figures)
            return remedied

    def _plain(self, schedule: Schedule, observed: Observed) -> _Converted:
        return self._converted(schedule, self._steps(are_remedies=False), observed.module)

    def _remedied(self, schedule: Schedule, floats: Program) -> _Converted:
        floats = self._run(schedule, self._steps(are_remedies=True), "float", floats)
        return self._converted(schedule, schedule.steps, self.pt2e.observed(floats, self.batches))

    def _converted(
        self, schedule: Schedule, steps: Sequence[Step], observed: Program
    ) -> _Converted:
        converted = self.pt2e.converted(self._run(schedule, steps, "observed", observed))
        floats = _without_scales(converted)
        return _Converted(self._run(schedule, steps, "quantized", converted, floats), floats)

    def _steps(self, are_remedies: bool) -> list[Step]:
        return [step for step in self.schedule.steps if step.spec.remedy == are_remedies]

    def _run(
        self,
        schedule: Schedule,
        steps: Sequence[Step],
        graph: Calibrated,
        program: Program,
        floats: Mapping[str, Any] | None = None,
    ) -> Program:
        given = self.pt2e, self.conditions, self.batches, floats or {}
        runner = CalibratedRunner(schedule, program, self.example, *given)
        return runner.run([step for step in steps if step.spec.calibrated == graph])


def _without_scales(converted: Program) -> dict[str, Any]:
    """The model's own fixed tensors."""
    rounding = (node for node in converted.graph.nodes if is_qdq(node))
    scales = {s.target for node in rounding for s in node.all_input_nodes if s is not operand(node)}
    tensors = tensors_of(converted)
    return {name: tensors[name] for name in tensors.keys() - scales - converted.mutated}
