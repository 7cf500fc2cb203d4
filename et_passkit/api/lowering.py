"""`lower` and `measure`, and what becomes of their result."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchProgramManager
from torch.export import ExportedProgram

from et_passkit.accuracy.execution import plain_method
from et_passkit.accuracy.simulation import Simulator
from et_passkit.api.partitioners import as_plan
from et_passkit.api.plan import journal_of
from et_passkit.api.tasks import Task, read
from et_passkit.contracts.errors import PasskitError, unknown
from et_passkit.engine.process import contained
from et_passkit.lowering.auto import run_searching
from et_passkit.lowering.capturing import Source
from et_passkit.lowering.lowered import Lowered, history_of, simulator_of
from et_passkit.lowering.request import Request
from et_passkit.lowering.reviewing import review
from et_passkit.reporting.files import require_ours, write_together
from et_passkit.reporting.progress import Progress, reporter
from et_passkit.reporting.records import Cost


@contained
def lower(
    model: torch.nn.Module | ExportedProgram | Mapping[str, Any] | str,
    inputs: Any,
    target: Any,
    *,
    quantizer: Any = None,
    overrides: Mapping[str | type, str] | None = None,
    calibration: Iterable[Any] | PathLike[str] | None = None,
    validation: Iterable[Any] | PathLike[str] | Literal[False] | None = None,
    feedback: Mapping[int, int] | None = None,
    min_sqnr_db: float | None = None,
    limits: Mapping[str, float | str] | None = None,
    metrics: Sequence[str] | Mapping[str, str | Callable[[Any, Any], Any]] | None = None,
    progress: bool | Callable[[str, int, int], None] = True,
    dynamic_shapes: Any = None,
    compile_config: EdgeCompileConfig | None = None,
    generate_etrecord: bool = False,
    quantized_io: bool | None = None,
    camera: bool | None = None,
    constant_methods: Mapping[str, Any] | None = None,
    simulator: str | None = None,
    cost_model: str | None = None,
    reader: str | None = None,
    reader_options: Mapping[str, Any] | None = None,
    model_options: Mapping[str, Any] | None = None,
    **plan_options: Any,
) -> Lowered:
    """Export, run the pre-quant passes, quantize, run the edge passes, partition, and measure.

    Args:
        model: A module, or a program from ``torch.export``. It is not changed. For several
            methods give them by name, and so too ``inputs`` and the data. ``"hf:NAME"`` and
            ``"timm:NAME"`` load one, with its inputs.
        inputs: A tuple of example inputs, or a dictionary of keyword inputs. None stands for an
            exported program's own examples.
        target: What `plan` takes, or a `Plan`.
        quantizer: One of the target's presets, such as ``"int8"`` or ``"a16w8"``; ``"auto"`` for
            the fastest mix within the limits on accuracy; a PT2E quantizer; or None for float.
        overrides: Another preset, or ``"float"``, for modules by name or by type.
        calibration: Batches like ``inputs``, or a file or folder. A quantizer that sets ranges
            needs them. ``[inputs]`` says that the example is meant.
        validation: Batches on which the result is compared with the float model. By default a few
            calibration batches are, and a wrong result is refused. False measures nothing.
            A batch may be ``(inputs, labels)``.
        feedback: For state that travels through ports, ``{input position: output position}``.
        min_sqnr_db: Raise `AccuracyError` if the worst output is below this, and only then.
        limits: Likewise by metric: its worst value, or a loss such as ``"float-2%"``.
        metrics: The names of more metrics, or by name your own ``metric(expected, actual)``.
        progress: Draw a bar while validating or searching, if stderr is a terminal; or
            ``progress(label, done, total)``.
        dynamic_shapes: As for ``torch.export.export``.
        compile_config: Replaces the vendor's edge config.
        generate_etrecord: Keep an ETRecord, as ExecuTorch's option of that name does.
        quantized_io: The program takes and gives integer codes, as ``report.io`` describes them.
        camera: The program takes its image as uint8 with the channels last, and normalises it as
            ``reader_options`` say.
        constant_methods: Values that the program returns by name, as in ExecuTorch.
        simulator: The name of the one to run the result on, in place of the target's first.
        cost_model: Likewise, the one to estimate with.
        reader: The name of the one for data in files. By default their suffixes decide.
        reader_options: Its settings, such as ``mean`` and ``std`` for photographs.
        model_options: The settings of a model's loader, such as ``context`` for ``hf:``.
        plan_options: The keyword arguments of `plan`.
    """
    request = Request(
        quantizer=quantizer,
        overrides=overrides,
        min_sqnr_db=min_sqnr_db,
        limits=limits,
        metrics=metrics,
        simulator=simulator,
        cost_model=cost_model,
        quantized_io=quantized_io,
        camera=camera,
        compile_config=compile_config,
        constant_methods=constant_methods,
        generate_etrecord=generate_etrecord,
    )
    source = Source(model, inputs, dynamic_shapes, calibration, validation, feedback, model_options)
    plan = as_plan(target, plan_options)
    return fulfil(read(plan, source, request, reader, reader_options), progress)


@contained
def measure(
    model: torch.nn.Module | ExportedProgram | Mapping[str, Any] | str,
    inputs: Any,
    target: Any,
    **options: Any,
) -> tuple[Lowered, Cost]:
    """`lower`, and what the result costs. With ``only=[]`` this measures the stock flow.

    Without data it calibrates on the example, and of a wrong result it only warns.
    """
    progress = options.pop("progress", True)
    edge = fulfil(read_trial(model, inputs, target, options), progress)
    assert edge.report.cost is not None
    return edge, edge.report.cost


def read_trial(model: Any, inputs: Any, target: Any, options: Any) -> Task:
    """For the entrances that measure, and take `lower`'s arguments without listing them."""
    rest = {k: v for k, v in options.items() if k not in inspect.unwrap(lower).__kwdefaults__}

    def fields_of(kind: Any) -> dict[str, Any]:
        return {
            k: options[k] for k in kind.__dataclass_fields__.keys() & options.keys() - rest.keys()
        }

    source, request = Source(model, inputs, **fields_of(Source)), Request(**fields_of(Request))
    reading = options.get("reader"), options.get("reader_options")
    trial = replace(request, estimates=True, is_trial=True)
    return read(as_plan(target, rest), source, trial, *reading)


def fulfil(task: Task, progress: bool | Progress) -> Lowered:
    """Lower, searching where that is asked for, and hold the result to the user's limits."""
    journal, unit = journal_of(task.plan), task.unit
    requests = [task.request.of(name) for name in unit.methods]
    is_asked = any(method.validation for method in unit.methods.values()) or any(
        request.metrics or request.has_limits for request in requests
    )
    shown = progress if is_asked or callable(progress) else False
    with reporter(shown, is_long=any(request.searches for request in requests)) as tell:
        lowered, accounts = run_searching(unit, task.request, journal.for_lowering(), tell)
        review(lowered, accounts, tell)
    mixes = {name: route.request.mix for name, route in history_of(lowered).routes.items()}
    journal.saved = task.as_saved(mixes)
    return lowered


@contained
def simulator(edge: EdgeProgramManager, method: str | None = None) -> Simulator:
    """The result of `lower` or `measure`, as a function with the model's own inputs and outputs.

    Args:
        method: Which one, if there are several.
    """
    edge = _unwrapped(edge, "simulator")
    names = sorted(edge.methods)
    if (name := method or ("forward" if len(names) > 1 else names[0])) not in names:
        raise unknown("The program", "method", name, names)
    if isinstance(edge, Lowered):
        return simulator_of(edge, name)
    return Simulator(plain_method(edge.exported_program(name), name))


def to_executorch(edge: EdgeProgramManager) -> ExecutorchProgramManager:
    """`Lowered.to_executorch`, for what `lower` or `measure` returns."""
    return _lowered(edge, "to_executorch").to_executorch()


@contained
def write_firmware(edge: EdgeProgramManager, folder: str | Path, name: str = "model") -> None:
    """Write what `lower` returns as C sources, with a ``CMakeLists.txt`` and a test.

    Args:
        folder: It is made if need be. No file in it is replaced, unless this has written it.
        name: Begins each file, function and macro.
    """
    from et_passkit.firmware.folder import firmware_files

    lowered, folder = _lowered(edge, "write_firmware"), Path(folder).expanduser()
    files = firmware_files(lowered, lowered.to_executorch().buffer, name)
    require_ours(folder, files)
    write_together({folder / file: content for file, content in files.items()})


def _lowered(edge: Any, caller: str) -> Lowered:
    if not isinstance(edge := _unwrapped(edge, caller), Lowered):
        raise PasskitError(
            f"{caller} takes what lower returns. For another EdgeProgramManager, call its own "
            "to_executorch."
        )
    return edge


def _unwrapped(edge: Any, caller: str) -> EdgeProgramManager:
    if isinstance(edge, tuple) and edge and isinstance(edge[0], EdgeProgramManager):
        edge = edge[0]
    if not isinstance(edge, EdgeProgramManager):
        raise PasskitError(
            f"{caller} takes what lower returns, not a {type(edge).__name__}. "
            "Give it the EdgeProgramManager, not the result of its to_executorch."
        )
    return edge
