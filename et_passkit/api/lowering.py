"""`lower`: a model's whole way to a partitioned edge program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from torch.export import ExportedProgram

from et_passkit.api import choices, methods
from et_passkit.api.attempts import Job
from et_passkit.api.auto import Search
from et_passkit.api.capturing import capture
from et_passkit.api.compiling import Output
from et_passkit.api.partitioners import as_plan
from et_passkit.api.plan import Plan, extras_of, pipeline_of
from et_passkit.api.profiling import profile_of
from et_passkit.api.quantizing import (
    data_for_search,
    quantizer_name,
    scheme_of,
    with_overrides,
    without_held_out,
)
from et_passkit.api.report import Report
from et_passkit.api.results import RESULTS, Method, Result, warn_if_too_large
from et_passkit.api.training import after_training
from et_passkit.api.validating import Validation
from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import AUTO, INT8
from et_passkit.planning.saved import Choices, SavedMethod
from et_passkit.planning.target_options import SRAM
from et_passkit.quantization.calibration import calibration_calls, copied
from et_passkit.reporting.progress import reporter
from et_passkit.reporting.quantization import Quantization
from et_passkit.reporting.records import Cost
from et_passkit.reporting.report import forget_lowering

_FORWARD = "forward"


def lower(
    model: torch.nn.Module | ExportedProgram | Mapping[str, Any],
    inputs: Any,
    target: Any,
    *,
    quantizer: Any = None,
    overrides: Mapping[str | type, str] | None = None,
    calibration: Iterable[Any] | None = None,
    validation: Iterable[Any] | Literal[False] | None = None,
    min_sqnr_db: float | None = None,
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
    progress: bool | Callable[[str, int, int], None] = True,
    dynamic_shapes: Any = None,
    compile_config: EdgeCompileConfig | None = None,
    generate_etrecord: bool = False,
    quantized_io: bool | None = None,
    constant_methods: Mapping[str, Any] | None = None,
    **plan_options: Any,
) -> EdgeProgramManager:
    """Export, run the pre-quant passes, quantize, run the edge passes, partition, and measure.

    Args:
        model: A module, or a program from ``torch.export``. It is not changed. For several
            methods give them by name, and so too ``inputs`` and the data.
        inputs: A tuple of example inputs, or a dictionary of keyword inputs. None stands for an
            exported program's own examples.
        target: What `plan` takes, or a `Plan`, whose report then says what happened.
        quantizer: One of the target's presets, such as ``"int8"`` or ``"a16w8"``; ``"auto"`` for
            the fastest mix that reaches ``min_sqnr_db``; a PT2E quantizer; or None for float.
        overrides: Another preset, or ``"float"``, for modules by name or by type.
        calibration: Batches like ``inputs``. By default the example alone.
        validation: Batches on which the result is compared with the float model. By default one
            batch is, as a cheap check. False measures nothing.
        min_sqnr_db: Raise `AccuracyError` if the worst output is below this.
        metrics: Your own by name, each ``metric(expected, actual)`` for one batch's outputs.
        progress: Draw a bar while validating or searching, if stderr is a terminal; or
            ``progress(label, done, total)``.
        dynamic_shapes: As for ``torch.export.export``.
        compile_config: Replaces the vendor's edge config.
        generate_etrecord: Keep an ETRecord, as ExecuTorch's option of that name does.
        quantized_io: The program takes and gives integer codes, as ``report.io`` describes them.
        constant_methods: Values that the program returns by name, as in ExecuTorch.
        plan_options: The keyword arguments of `plan`.
    """
    return lowered(
        *(model, inputs, as_plan(target, plan_options)),
        quantizer=quantizer,
        overrides=overrides,
        calibration=calibration,
        validation=validation,
        min_sqnr_db=min_sqnr_db,
        metrics=metrics,
        progress=progress,
        dynamic_shapes=dynamic_shapes,
        compile_config=compile_config,
        generate_etrecord=generate_etrecord,
        quantized_io=quantized_io,
        constant_methods=constant_methods,
    )


def measure(
    model: torch.nn.Module | ExportedProgram | Mapping[str, Any],
    inputs: Any,
    target: Any,
    **options: Any,
) -> tuple[EdgeProgramManager, Cost]:
    """`lower`, and what the result costs. With ``only=[]`` this measures the stock flow."""
    own, plan_options = split_options(options)
    plan = as_plan(target, plan_options)
    edge = lowered(model, inputs, plan, estimates=True, **own)
    assert plan.report.cost is not None
    return edge, plan.report.cost


def lowered(
    model: Any,
    inputs: Any,
    plan: Plan,
    *,
    estimates: bool = False,
    explains: bool = True,
    **options: Any,
) -> EdgeProgramManager:
    """Every entrance's way through the stages. ``options`` are `lower`'s own."""
    given = _with_saved_choices((lower.__kwdefaults__ or {}) | options, model, plan)
    estimates |= SRAM in plan.context.options
    methods.require_distinct(model if isinstance(model, Mapping) else [_FORWARD], given)
    saved: dict[str, SavedMethod] = {}
    if isinstance(model, Mapping):
        parts, edges = methods.by_method(model, inputs, given), {}
        forget_lowering(plan.report)
        for name, (part, example, own) in parts.items():
            apart = replace(plan, report=Report())
            try:
                edges[name], saved[name] = _method(
                    name, part, example, apart, own, estimates, explains
                )
            except PasskitError as error:
                error.args = (f"In the method {name}: {error}",)
                raise
            finally:
                methods.add_method(plan.report, name, apart.report)
        edge = methods.joined(edges, given["constant_methods"], plan)
    else:
        edge, saved[_FORWARD] = _method(_FORWARD, model, inputs, plan, given, estimates, explains)
    extras_of(plan).latest = _choices_of(given, saved)
    if explains:
        warn_if_too_large(edge, plan)
    return edge


def _method(
    method: str,
    model: Any,
    inputs: Any,
    plan: Plan,
    given: dict[str, Any],
    estimates: bool,
    explains: bool,
) -> tuple[EdgeProgramManager, SavedMethod]:
    loaded = extras_of(plan).loaded
    wanted = (loaded and loaded.methods.get(method)) or SavedMethod()
    name = quantizer_name(given, plan, has_mix=wanted.mix is not None)
    pipeline_of(plan).catalog.require_toolchain()
    program, example = capture(model, inputs, given["dynamic_shapes"])
    choices.require_fit(wanted, found := choices.method_of(program))
    if after_training(program, plan, given):
        name, given = None, given | {"quantizer": None}
    scheme = name and scheme_of(INT8 if name == AUTO else name, given["overrides"], program, plan)
    calibration, batches, minimum = (given[k] for k in ("calibration", "validation", "min_sqnr_db"))
    if name == AUTO and wanted.mix:
        calibration = list(map(copied, calibration_calls(program, example, calibration)))
        calibration = without_held_out(calibration) if wanted.mix.holds_out else calibration
    elif name == AUTO:
        calibration, batches = data_for_search(program, example, calibration, batches)
    validation = Validation(program, example, batches, minimum, given["metrics"], explains)
    report, progress = plan.report, given["progress"]
    forget_lowering(report)

    shown = progress if validation.is_asked or callable(progress) else False
    with reporter(shown, is_long=name == AUTO and not wanted.mix) as tell:
        settings = given["compile_config"], given["generate_etrecord"], bool(given["quantized_io"])
        output = Output(*settings, given["constant_methods"], method)
        job = Job(
            plan, program, example, calibration, validation, given["dynamic_shapes"], output, tell
        )
        if scheme and name == AUTO and wanted.mix:
            chosen, taken = choices.replayed(wanted.mix, job, scheme, calibration)
            attempt, account = job.attempt(chosen, estimates), Quantization(AUTO, taken)
            found = replace(found, mix=wanted.mix)
        elif scheme and name == AUTO:
            attempt, account, chosen = Search(job, scheme, calibration, minimum).run()
            found = replace(found, mix=choices.mix_of(chosen, given["validation"] is None))
        else:
            attempt = job.attempt(scheme or given["quantizer"], estimates)
            account = Quantization(name or "")
        edge, snapshots = attempt.lowering.edge, attempt.lowering.snapshots
        kept = Method(snapshots.model, snapshots.lowered, snapshots.compiled, snapshots.io)
        RESULTS[edge] = Result(plan, {_FORWARD: kept})
        report.on_cpu, report.io = attempt.lowering.on_cpu, snapshots.io
        report.profile = profile_of(attempt.estimate)
        if scheme:
            report.quantization = with_overrides(account, scheme, snapshots.rewritten)
        validation.explain(attempt.compiler, attempt.measured, tell)
    if estimates or attempt.estimate or validation.is_asked:
        report.cost = attempt.cost
    validation.judge(attempt.compiler)
    return edge, found


def _with_saved_choices(given: dict[str, Any], model: Any, plan: Plan) -> dict[str, Any]:
    """What the caller gives wins over a loaded plan."""
    if (loaded := extras_of(plan).loaded) is None:
        return given
    names = list(model) if isinstance(model, Mapping) else [_FORWARD]
    if loaded.methods and loaded.methods.keys() != set(names):
        raise PasskitError(
            f"The saved plan does not fit the model: its methods are {list(loaded.methods)}, and "
            f"the model's {names}. Save a plan for this model."
        )
    keys = ("quantizer", "overrides", "quantized_io")
    return given | {key: getattr(loaded, key) for key in keys if given[key] in (None, {})}


def _choices_of(given: dict[str, Any], saved: dict[str, SavedMethod]) -> Choices | str:
    quantizer, overrides = given["quantizer"], choices.override_names(given["overrides"])
    if not isinstance(quantizer, str | None) or not all(
        isinstance(p, str) for p in overrides.values()
    ):
        return "A plan can hold one preset's name and one set of overrides. Lower with those."
    return Choices(quantizer, bool(given["quantized_io"]), overrides, saved)


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keyword arguments as those that are `lower`'s own, and those that are `plan`'s."""
    own = {name: options[name] for name in lower.__kwdefaults__ or () if name in options}
    return own, {name: option for name, option in options.items() if name not in own}
