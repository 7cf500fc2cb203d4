"""The stages of a lowering, in order. Every entrance runs them all, or a stretch of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from et_passkit.contracts.errors import PasskitError
from et_passkit.data.calls import require_finite
from et_passkit.engine.program import Program
from et_passkit.lowering.lowered import History, Lowered
from et_passkit.lowering.measuring import measure
from et_passkit.lowering.partitioning import partition
from et_passkit.lowering.report import Report
from et_passkit.lowering.request import Request
from et_passkit.lowering.routes import Route, routes_for
from et_passkit.lowering.unit import Method, Unit
from et_passkit.quantization.layers import layer_of, spelled
from et_passkit.quantization.pt2e import sets_ranges, tensors_of
from et_passkit.quantization.scheme import Scheme
from et_passkit.reporting.observer import Observer
from et_passkit.reporting.progress import Progress, silent
from et_passkit.running import stages


def run_pipeline(
    unit: Unit, request: Request, report: Report, progress: Progress = silent
) -> Lowered:
    with routes_for(unit, request, report) as routes:
        unit = unit.each(pre_quant, routes)
        unit = unit.each(calibrate, routes)
        unit = unit.each(quantize, routes)
        unit, edge = partition(unit, routes, request)  # With the edge passes, and the seams'.
    return measure(Lowered(edge, History(unit, routes), report), progress)


def run_stretch(
    method: Method, request: Request, *stretch: Callable[[Method, Route], Method]
) -> Method:
    with routes_for(Unit.of(method), request, Observer()) as routes:
        for stage in stretch:
            method = stage(method, routes[method.name])
    return method


def pre_quant(method: Method, route: Route) -> Method:
    program = method.model
    for schedule in (vendor.schedule for vendor in route.vendors):
        schedule.missed.update(method.origin.passes if method.origin else ())
        program = stages.pre_quant(schedule, program, method.inputs)
    return replace(method, rewritten=program, program=program)


def calibrate(method: Method, route: Route) -> Method:
    if route.quantizer is None:
        return method
    if not method.calibration:
        require_finite(method.example, "Calibration batch 1, the example,")
    observed = route.calibrator(method).calibrate(method.rewritten)
    is_guessing = not (method.calibration or route.request.is_trial)
    if is_guessing and (sets_ranges(observed.module) or route.request.quantized_io):
        raise PasskitError(
            "The quantizer sets ranges from data, and has none. Give real inputs in calibration=, "
            "or --calibration. If the example is such an input, say so with calibration=[inputs]."
        )
    return replace(method, observed=observed)


def quantize(method: Method, route: Route) -> Method:
    if method.observed is None:
        return method
    given = method.rewritten, method.observed, method.dynamic_shapes
    program, unfolded = route.calibrator(method).quantize(*given)
    if route.scheme and route.request.mix:
        _require_fit(route.scheme, Program(method.rewritten), unfolded)
    return replace(method, program=program, unfolded=unfolded, observed=None)


def _require_fit(scheme: Scheme, *graphs: Program) -> None:
    """A saved plan names layers and weights, which the model may have lost since."""
    layers = {spelled(layer_of(node)) for graph in graphs for node in graph.nodes()}
    lost = [f"layer {' at '.join(filter(None, own))}" for own in scheme.layers.keys() - layers]
    lost += [f"weight {name}" for name in scheme.levels.keys() - tensors_of(graphs[-1]).keys()]
    if lost:
        more = f" and {len(lost) - 1} more" * (len(lost) > 1)
        raise PasskitError(
            f"The saved plan does not fit the model: that has no {min(lost)}{more}. Search again "
            "with 'auto' and save that plan, or edit the file."
        )
