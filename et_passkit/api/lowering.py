"""`lower`: a model's whole way to a partitioned edge program."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from torch.export import ExportedProgram

from et_passkit.accuracy.simulation import Simulator
from et_passkit.api.attempts import Job
from et_passkit.api.auto import Search
from et_passkit.api.partitioners import own_plan
from et_passkit.api.plan import Plan, pipeline_of
from et_passkit.api.plan import plan as make_plan
from et_passkit.api.quantizing import data_for_search, quantizer_name, scheme_of, with_overrides
from et_passkit.api.validating import Validation
from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.contracts.spec import AUTO, INT8
from et_passkit.quantization.calibration import Call, as_call
from et_passkit.reporting.progress import reporter
from et_passkit.reporting.quantization import Quantization
from et_passkit.reporting.records import Cost

# For each result that is still in use, its program as it was lowered, and as the backend got it.
_results: weakref.WeakKeyDictionary[EdgeProgramManager, tuple[ExportedProgram, ExportedProgram]]
_results = weakref.WeakKeyDictionary()


def lower(
    model: torch.nn.Module | ExportedProgram,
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
    **plan_options: Any,
) -> EdgeProgramManager:
    """Export, run the pre-quant passes, quantize, run the edge passes, partition, and measure.

    Args:
        model: A module, or a program from ``torch.export``. It is not changed.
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
    )


def measure(
    model: torch.nn.Module | ExportedProgram, inputs: Any, target: Any, **options: Any
) -> tuple[EdgeProgramManager, Cost]:
    """`lower`, and what the result costs. With ``only=[]`` this measures the stock flow."""
    own, plan_options = split_options(options)
    plan = as_plan(target, plan_options)
    edge = lowered(model, inputs, plan, estimates=True, **own)
    assert plan.report.cost is not None
    return edge, plan.report.cost


def simulator(edge: EdgeProgramManager) -> Simulator:
    """The result of `lower` or `measure`, as a function with the model's own inputs and outputs."""
    if isinstance(edge, tuple) and edge and isinstance(edge[0], EdgeProgramManager):
        edge = edge[0]
    if not isinstance(edge, EdgeProgramManager):
        raise PasskitError(
            f"simulator takes what lower returns, not a {type(edge).__name__}. "
            "Give it the EdgeProgramManager, not the result of its to_executorch."
        )
    return Simulator(*_results.get(edge) or (edge.exported_program(), None))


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
    given = (lower.__kwdefaults__ or {}) | options
    name = quantizer_name(given, plan)
    pipeline_of(plan).catalog.require_toolchain()
    program, example = capture(model, inputs, given["dynamic_shapes"])
    scheme = name and scheme_of(INT8 if name == AUTO else name, given["overrides"], program, plan)
    calibration, batches, minimum = (given[k] for k in ("calibration", "validation", "min_sqnr_db"))
    if name == AUTO:
        calibration, batches = data_for_search(program, example, calibration, batches)
    validation = Validation(program, example, batches, minimum, given["metrics"], explains)
    report, progress = plan.report, given["progress"]
    report.cost, report.accuracy, report.unmeasured, report.on_cpu = None, None, "", []
    report.quantization = None

    with reporter(progress if validation.is_asked or callable(progress) else False) as tell:
        backend = {k: given[k] for k in ("dynamic_shapes", "compile_config", "generate_etrecord")}
        job = Job(plan, program, example, calibration, validation, progress=tell, **backend)
        if scheme and name == AUTO:
            attempt, account = Search(job, scheme, calibration, minimum).run()
        else:
            attempt = job.attempt(scheme or given["quantizer"], estimates)
            account = Quantization(name or "")
        edge, snapshots = attempt.lowering.edge, attempt.lowering.snapshots
        _results[edge] = snapshots.lowered, snapshots.compiled
        report.on_cpu = attempt.lowering.on_cpu
        if scheme:
            report.quantization = with_overrides(account, scheme, snapshots.rewritten)
        validation.explain(attempt.compiler, attempt.measured, tell)
    if estimates or validation.is_asked:
        report.cost = attempt.cost
    validation.judge(attempt.compiler)
    return edge


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keyword arguments as those that are `lower`'s own, and those that are `plan`'s."""
    own = {name: options[name] for name in lower.__kwdefaults__ or () if name in options}
    return own, {name: option for name, option in options.items() if name not in own}


def as_plan(target: Any, options: dict[str, Any]) -> Plan:
    if not isinstance(target, Plan):
        return (not options and own_plan(target)) or make_plan(target, **options)
    if options:
        raise PasskitError(f"The target is a Plan already. Give {', '.join(options)} to plan().")
    return target


def capture(model: Any, inputs: Any, dynamic_shapes: Any) -> tuple[ExportedProgram, Call]:
    """The exported program, and the example call that goes with it."""
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise PasskitError(
                "An ExportedProgram has its shapes already. Give dynamic_shapes to torch.export."
            )
        if inputs is None and model.example_inputs is None:
            raise PasskitError("The program holds no example inputs. Pass some as inputs.")
        return model, Call(*model.example_inputs) if inputs is None else as_call(inputs)
    if not isinstance(model, torch.nn.Module):
        raise PasskitError(
            f"The model is a {type(model).__name__}. Give a torch.nn.Module or an ExportedProgram."
        )
    if inputs is None:
        raise PasskitError("A module needs example inputs, such as (torch.randn(1, 3, 224, 224),).")
    example = as_call(inputs)
    try:
        return torch.export.export(model, *example, dynamic_shapes=dynamic_shapes), example
    except Exception as error:
        raise PasskitError(
            f"torch.export cannot capture the model with these inputs ({one_line(error)}). "
            "Check that model(*inputs) runs, then see what torch.export.draft_export reports."
        ) from error
