"""Hold a result to what the user asked for: explain where accuracy went, and warn or refuse."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from et_passkit.accuracy.analysis import Suspect
from et_passkit.accuracy.bisection import bisect
from et_passkit.contracts.errors import AccuracyError, PasskitError, describe, warn
from et_passkit.engine.program import Program
from et_passkit.lowering import isolating
from et_passkit.lowering.lowered import Lowered, history_of, report_of
from et_passkit.lowering.measuring import is_asked
from et_passkit.lowering.routes import Route
from et_passkit.lowering.unit import Method
from et_passkit.planning.target_options import FLASH, SRAM, heap_refusal
from et_passkit.precision import explaining
from et_passkit.reporting.accuracy import Accuracy, BackendFault
from et_passkit.reporting.progress import Progress
from et_passkit.reporting.quantization import Quantization
from et_passkit.reporting.report import sum_up
from et_passkit.running.reproducer import Reproducer
from et_passkit.verification.evaluator import CannotRun

_ADVICE = {
    "passes": "Turn verification on, or find the pass in the report and disable it.",
    "quantization": "Calibrate on inputs like the real ones, narrow that range in the model, or "
    "keep the layer in 16 bits or in float with overrides=. quantizer='auto' finds such layers.",
    "backend": "Write that part of the model in another way, and report it to the vendor: "
    "audit=True may name the pass at fault.",
}
_IF_IT_CRASHES = (
    "Write that part of the model in another way. If your device has a kernel that is missing "
    "here, lower with validation=False (--no-validation)."
)
_AFTER_A_SEARCH = (
    "That is the best that 'auto' reached. Ask for less, calibrate on more real inputs, or leave "
    "that layer in float with overrides=."
)


def review(lowered: Lowered, searched: Mapping[str, Quantization], progress: Progress) -> None:
    """``searched`` has the account of each method for which ``auto`` searched."""
    unit, routes = history_of(lowered).unit, history_of(lowered).routes
    unit.each(partial(_account, lowered, searched), routes)
    unit.each(partial(_explain, lowered, progress), routes)
    sum_up(lowered.report)
    unit.each(partial(_judge, lowered), routes)
    _require_room(lowered)


def _account(
    lowered: Lowered, searched: Mapping[str, Quantization], method: Method, route: Route
) -> Method:
    if scheme := route.scheme:
        found = explaining.overridden(Program(method.rewritten), scheme.overrides)
        for override in (override for override, choices in found.items() if not choices):
            warn(
                f"The override {override.key!r} has no effect: a pass has folded its layers into "
                "others, or another override decides them. Name the module that holds them now."
            )
        saved = explaining.replayed(scheme, method.unfolded) if method.unfolded else ()
        name = route.request.quantizer or scheme.default
        account = searched.get(method.name) or Quantization(name, tuple(saved))
        choices = *(choice for own in found.values() for choice in own), *account.choices
        report_of(lowered, method).quantization = replace(account, choices=choices)
    return method


def _explain(lowered: Lowered, progress: Progress, method: Method, route: Route) -> Method:
    report, analysis = report_of(lowered, method), method.analysis
    if (accuracy := report.accuracy) and analysis:
        if method.validation or accuracy.is_ruined or _is_missed(accuracy, route):
            with contextlib.suppress(CannotRun):  # Rounding one layer alone may break an index.
                accuracy = analysis.with_layers(accuracy)
        is_kept = route.vendors[0].schedule.settings.reproducers is not None
        is_refused = _is_backend_wrong(method) and not route.request.is_trial
        if analysis.suspect and (is_asked(method, route) or is_kept or is_refused):
            accuracy = replace(accuracy, backend_fault=_fault(route, analysis.suspect, progress))
        report.accuracy = accuracy
    return method


def _judge(lowered: Lowered, method: Method, route: Route) -> Method:
    report, minimum = report_of(lowered, method), route.request.min_sqnr_db

    def is_noise(accuracy: Accuracy) -> bool:
        return accuracy.is_ruined and not route.request.limits

    if method.crash:
        message = f"{method.crash.rstrip('.')}. {_IF_IT_CRASHES}"
    elif (accuracy := report.accuracy) is None:
        return method
    elif missed := "; ".join(str(score) for score in accuracy.scores if score.shortfall):
        was_searched = bool(report.quantization and report.quantization.candidates)
        message = f"A limit is missed: {missed}. {_explained(accuracy, '', was_searched)}"
    elif _is_missed(accuracy, route):
        was_searched = bool(report.quantization and report.quantization.candidates)
        message = _explained(accuracy, f"below the {minimum:g} dB that was asked for", was_searched)
    elif minimum is None and (is_noise(accuracy) or _is_backend_wrong(method)):
        disagrees = "and the backend disagrees with the graph that it was given"
        problem = "which is mostly noise" if is_noise(accuracy) else disagrees
        message = f"{_explained(accuracy, problem)} To accept it, set your own min_sqnr_db."
    else:
        return method
    if route.request.has_limits or not route.request.is_trial:
        raise AccuracyError(message, report.cost.sqnr_db if report.cost else None, lowered)
    warn(message)
    return method


def _is_backend_wrong(method: Method) -> bool:
    return bool(method.analysis and method.analysis.suspect and method.analysis.suspect.is_wrong)


def _is_missed(accuracy: Accuracy, route: Route) -> bool:
    return (minimum := route.request.min_sqnr_db) is not None and accuracy.sqnr_db < minimum


def _explained(accuracy: Accuracy, problem: str, was_searched: bool = False) -> str:
    part = f" in {accuracy.worst_part.name}" if accuracy.worst_part else ""
    sentences = [
        f"The lowered model has an SQNR of {accuracy.sqnr_db:.1f} dB{part}"
        f"{problem and ', '}{problem} ({accuracy.method}).",
        f"The accuracy is lost {accuracy.place}.",
        _AFTER_A_SEARCH if was_searched else _ADVICE[accuracy.lost_in],
    ]
    fault = accuracy.backend_fault
    if fault and fault.reproducer:
        sentences.append(f"A reproducer is in {fault.reproducer}.")
    elif fault:
        sentences.append("Name a folder in reproducers= to keep that part.")
    if not accuracy.is_validated:
        sentences.append("Give validation= to measure and search on real inputs.")
    return " ".join(sentences)


def _fault(route: Route, suspect: Suspect, progress: Progress) -> BackendFault | None:
    schedule, is_early = route.vendors[0].schedule, suspect.is_before_quantization
    request = replace(route.request, targets=tuple(vendor.schedule for vendor in route.vendors))
    stage = isolating.through_quantizer if is_early else isolating.through_backend
    found = bisect(
        suspect.program, suspect.inputs, suspect.gap_db, partial(stage, request), progress
    )
    if found is None or schedule.settings.reproducers is None:
        return found.fault if found else None
    try:
        reproducer = Reproducer.of(
            schedule,
            f"{schedule.catalog.context.target}.backend",
            "pre_quant" if is_early else "post_quant",
            Program(found.program),
            found.program.example_inputs[0],
            f"The backend computes {found.fault} at {found.fault.sqnr_db:.1f} dB.",
            found.limit_db,
        )
        folder = reproducer.write_inside(schedule.settings.reproducers)
    except Exception as trouble:  # The finding matters more than our failure.
        warn(f"No reproducer could be written ({describe(trouble)}).")
        return found.fault
    return replace(found.fault, reproducer=str(folder))


def _require_room(lowered: Lowered) -> None:
    """For the sizes of memory that the user has stated."""
    report = lowered.report
    if report.target_options.keys().isdisjoint((SRAM, FLASH)):
        return
    lowered.to_executorch()
    cost, firmware = report.cost, report.firmware
    assert cost and firmware
    # A cost model's figure is of its own backend.
    vendors = cost.sram_kib if len(firmware.backends) == 1 else None
    if SRAM in report.target_options and firmware.on_heap and vendors is None:
        raise PasskitError(heap_refusal(firmware.on_heap[0]))
    sram = vendors or (firmware.arena_bytes + firmware.scratch_bytes) / 1024
    needs = {
        SRAM: (sram, "SRAM", "Tune with an SRAM limit, use integer buffers, or shrink the input"),
        FLASH: (
            firmware.pte_bytes / 1024,
            "flash",
            "Give the weights fewer bits, or shrink the model",
        ),
    }
    for option, (kib, memory, advice) in needs.items():
        if kib > (limit := report.target_options.get(option, kib)):
            has = f"and the board has {limit:,g}"
            message = f"The model needs {kib:,.1f} KiB of {memory}, {has}. {advice}."
            if not all(route.request.is_trial for route in history_of(lowered).routes.values()):
                raise PasskitError(message)
            warn(message)
