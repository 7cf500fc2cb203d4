"""The last stage: ask the cost model, and run the result beside the float model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from et_passkit.accuracy.analysis import Analysis, Snapshots, Unmeasurable
from et_passkit.accuracy.execution import delegates_of
from et_passkit.accuracy.isolation import ToolError
from et_passkit.accuracy.simulation import STAND_IN
from et_passkit.contracts.errors import PasskitError
from et_passkit.data.calls import Call, spread
from et_passkit.data.streams import first_frames, has_state
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.lowering import order
from et_passkit.lowering.leftovers import cpu_nodes, state_kernels
from et_passkit.lowering.lowered import Lowered, history_of, lowered_method, report_of, simulator_of
from et_passkit.lowering.profiling import profile_of
from et_passkit.lowering.report import Report
from et_passkit.lowering.routes import Route
from et_passkit.lowering.unit import Method
from et_passkit.quantization.integer_io import io_of
from et_passkit.reporting.accuracy import Accuracy
from et_passkit.reporting.progress import Progress
from et_passkit.reporting.records import Cost
from et_passkit.reporting.report import sum_up
from et_passkit.verification.evaluator import CannotRun
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.noise import EXACT_DB

# Calibration batches, where there are none for validation. A noisy classifier gets more, for as
# long as its classes may yet turn out to agree.
_CHECKED, _HOPELESS = (4, 16, 32), 0.4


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
    return bool(method.validation or route.scorer.asked) or route.request.has_limits


def _measured(lowered: Lowered, progress: Progress, method: Method, route: Route) -> Method:
    report, program = report_of(lowered, method), lowered.exported_program(method.name)
    estimate = None
    if route.cost_model:
        estimate = route.cost_model.estimate(lowered_method(lowered, method, route))
    report.on_cpu, report.io = list(method.on_cpu), io_of(program, method.codes, method.feedback)
    report.profile = profile_of(estimate)
    report.state_kernels = state_kernels(program, method.feedback)
    if method.validation is False:
        report.unmeasured = "validation is off"
    else:
        method = _analysed(lowered, progress, method, route)
    cost = Cost(len(delegates_of(Program(program))), len(cpu_nodes(program)))
    if estimate:
        figures = {key: getattr(estimate, key) for key in ("unit", "sram_kib", "is_timed")}
        cost = replace(cost, estimate=estimate.value, **figures)
    sqnr_db = report.accuracy.sqnr_db if report.accuracy else None
    shortfall = math.fsum(s.shortfall for s in report.accuracy.scores) if report.accuracy else 0.0
    if method.crash:
        sqnr_db, shortfall = -EXACT_DB, EXACT_DB * bool(route.request.limits)
    report.cost = replace(cost, sqnr_db=sqnr_db, shortfall=shortfall)
    return replace(method, estimate=estimate)


def _analysed(lowered: Lowered, progress: Progress, method: Method, route: Route) -> Method:
    report, asked = report_of(lowered, method), is_asked(method, route)
    snapshots = _snapshots(lowered, method)
    try:
        for calls in _checks(method):
            analysis = Analysis(
                snapshots,
                list(map(pytree.tree_leaves, calls)),
                *(bool(method.validation), asked, progress, route.scorer, method.feedback),
            )
            report.accuracy = accuracy = analysis.measure()
            if not _may_keep_classes(accuracy, len(calls)):
                break
    except ToolError as error:
        report.unmeasured = str(error)
        return replace(method, crash=str(error))
    except Unmeasurable as error:
        if asked:
            raise PasskitError(
                f"Accuracy cannot be measured: {error}. Mend that, or lower without validation, "
                "min_sqnr_db, limits and metrics."
            ) from error
        report.unmeasured = str(error)
        return method
    is_stand_in = not accuracy.is_simulated or STAND_IN in accuracy.ran_on
    if is_stand_in and route.request.has_limits:
        limit = "A limit" if route.request.min_sqnr_db is None else "min_sqnr_db"
        raise PasskitError(
            f"{limit} cannot be judged, since what ships cannot be run here, only "
            f"{accuracy.ran_on}. Name another simulator, or leave the limit out."
        )
    return replace(method, analysis=analysis)


def _snapshots(lowered: Lowered, method: Method) -> Snapshots:
    """Each starts from what the earlier methods leave in shared buffers, at that same stage."""
    unit, validates = history_of(lowered).unit, bool(method.validation)
    state = order.state_before(method, unit, lambda own: own.program, validates)
    return Snapshots(
        order.primed(method, unit, lambda own: own.model, validates).source,
        order.primed(method, unit, lambda own: own.rewritten, validates).source,
        method.unfolded and order.starting_from(method.unfolded, state),
        order.starting_from(Program(method.program), state).source,
        [order.starting_from(program, state) for program in method.around_edge_passes],
        partial(simulator_of, lowered, method.name, validates=validates),
    )


def _checks(method: Method) -> Iterator[Sequence[Call]]:
    """The batches for one measurement, and then more of them."""
    model, batches = Program(method.model), method.checks or method.batches
    if method.validation:
        yield method.validation
    elif has_state(model, method.feedback):
        frames = batches[:1]
        with contextlib.suppress(CannotRun):  # The analysis will say so.
            frames = first_frames(Eager(model), batches)
        yield frames
    else:
        counts = dict.fromkeys(min(count, len(batches)) for count in _CHECKED)
        yield from (spread(batches, count) for count in counts)


def _may_keep_classes(accuracy: Accuracy, batches: int) -> bool:
    if not accuracy.is_ruined or accuracy.top1_agreement is None or accuracy.batches < batches:
        return False
    return accuracy.top1_agreement > (_HOPELESS if batches > _CHECKED[0] else 0)
