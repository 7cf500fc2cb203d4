"""The last stage: ask the cost model, and run the result beside the float model."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from et_passkit.accuracy.analysis import Analysis, Snapshots, Unmeasurable
from et_passkit.accuracy.execution import delegates_of
from et_passkit.accuracy.isolation import ToolError
from et_passkit.accuracy.simulation import STAND_IN
from et_passkit.contracts.errors import PasskitError
from et_passkit.data.calls import spread
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.lowering.leftovers import cpu_nodes
from et_passkit.lowering.lowered import Lowered, history_of, lowered_method, report_of, simulator_of
from et_passkit.lowering.profiling import profile_of
from et_passkit.lowering.report import Report
from et_passkit.lowering.routes import Route
from et_passkit.lowering.unit import Method
from et_passkit.quantization.integer_io import io_of
from et_passkit.reporting.progress import Progress
from et_passkit.reporting.records import Cost
from et_passkit.reporting.report import sum_up
from et_passkit.verification.noise import EXACT_DB

_CHECKED = 4  # Calibration batches, where there are none for validation.


def measure(lowered: Lowered, progress: Progress) -> Lowered:
    """This fills in the report."""
    history, report = history_of(lowered), lowered.report
    if history.unit.is_named:
        blank = partial(Report, report.target, target_options=report.target_options)
        report.methods = {name: blank() for name in history.unit.methods}
    unit = history.unit.each(partial(_measured, lowered, progress), history.routes)
    sum_up(report)
    return Lowered(lowered, replace(history, unit=unit), report)


def is_asked(method: Method, route: Route) -> bool:
    """Whether the user wants accuracy measured. Unasked, there is only a cheap check."""
    return bool(method.validation or route.metrics) or route.request.min_sqnr_db is not None


def _measured(lowered: Lowered, progress: Progress, method: Method, route: Route) -> Method:
    report, program = report_of(lowered, method), lowered.exported_program(method.name)
    estimate = None
    if route.cost_model:
        estimate = route.cost_model.estimate(lowered_method(lowered, method, route))
    report.on_cpu, report.io = list(method.on_cpu), io_of(program, method.codes)
    report.profile = profile_of(estimate)
    if method.validation is False:
        report.unmeasured = "validation is off"
    else:
        method = _analysed(lowered, progress, method, route)
    cost = Cost(len(delegates_of(Program(program))), len(cpu_nodes(program)))
    if estimate:
        cost = replace(
            cost, estimate=estimate.value, unit=estimate.unit, sram_kib=estimate.sram_kib
        )
    sqnr_db = report.accuracy.sqnr_db if report.accuracy else None
    report.cost = replace(cost, sqnr_db=-EXACT_DB if method.crash else sqnr_db)
    return replace(method, estimate=estimate)


def _analysed(lowered: Lowered, progress: Progress, method: Method, route: Route) -> Method:
    report, asked = report_of(lowered, method), is_asked(method, route)
    programs = method.model, method.rewritten, method.unfolded, method.program
    simulator = partial(simulator_of, lowered, method.name)
    analysis = Analysis(
        Snapshots(*programs, method.around_edge_passes, simulator),
        list(map(pytree.tree_leaves, method.validation or spread(method.batches, _CHECKED))),
        *(bool(method.validation), asked, progress, route.metrics or {}),
    )
    try:
        report.accuracy = accuracy = analysis.measure()
    except ToolError as error:
        report.unmeasured = str(error)
        return replace(method, crash=str(error))
    except Unmeasurable as error:
        if asked:
            raise PasskitError(
                f"Accuracy cannot be measured: {error}. Mend that, or lower without validation, "
                "min_sqnr_db and metrics."
            ) from error
        report.unmeasured = str(error)
        return method
    is_stand_in = not accuracy.is_simulated or STAND_IN in accuracy.ran_on
    if is_stand_in and route.request.min_sqnr_db is not None:
        raise PasskitError(
            f"min_sqnr_db cannot be judged, since what ships cannot be run here, only "
            f"{accuracy.ran_on}. Name another simulator, or leave the limit out."
        )
    return replace(method, analysis=analysis)
