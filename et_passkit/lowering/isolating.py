"""What one of a vendor's stages alone makes of a part of a model. Nothing is reported."""

from __future__ import annotations

from torch.export import ExportedProgram

from et_passkit.accuracy.execution import Function
from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import INT8
from et_passkit.data.calls import Call
from et_passkit.lowering.lowered import simulator_of
from et_passkit.lowering.pipeline import calibrate, quantize, run_pipeline, run_stretch
from et_passkit.lowering.report import Report
from et_passkit.lowering.request import Request
from et_passkit.lowering.unit import Method, Unit
from et_passkit.planning.schedule import Schedule, Settings
from et_passkit.quantization.unrounded import unrounded


def through_backend(request: Request, program: ExportedProgram) -> Function:
    """The edge passes and the backend."""
    targets = _on_edge(request.targets)
    alone = Request(targets, simulator=request.simulator, compile_config=request.compile_config)
    lowered = run_pipeline(Unit.of(_method(program)), alone, Report())
    if not (simulator := simulator_of(lowered, "forward")).is_simulated:
        raise PasskitError(f"The backend's result cannot be run, only {simulator.ran_on}.")
    return lambda inputs: simulator.run(inputs)[1]


def through_quantizer(request: Request, program: ExportedProgram) -> Function:
    """The quantizer's own passes, with nothing rounded."""
    given = request.preset if request.preset in request.targets[0].catalog.parts.presets else INT8
    quantizer = given if request.preset else request.quantizer
    alone = Request(_on_edge(request.targets), quantizer, is_trial=True)
    unfolded = run_stretch(_method(program), alone, calibrate, quantize).unfolded
    assert unfolded is not None
    return unrounded(unfolded)


def _method(program: ExportedProgram) -> Method:
    return Method.of("forward", program, Call(*program.example_inputs), validation=False)


def _on_edge(targets: tuple[Schedule, ...]) -> tuple[Schedule, ...]:
    steps = (tuple(step for step in one.steps if step.stage != "pre_quant") for one in targets)
    quiet = Settings(verify=False)
    return tuple(Schedule(one.catalog, quiet, own) for one, own in zip(targets, steps, strict=True))
