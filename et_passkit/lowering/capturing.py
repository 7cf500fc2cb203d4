"""The first stage: from what the user calls a model and its data to a `Unit`."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.data.calls import Call, as_call, checked_calls
from et_passkit.data.files import Files
from et_passkit.lowering.toolchains import toolchain_of
from et_passkit.lowering.unit import Method
from et_passkit.planning.schedule import Schedule
from et_passkit.quantization.training import Trainable, finished


@dataclass(frozen=True)
class Source:
    """One method as the user gave it. Its data are batches, or paths."""

    model: Any
    inputs: Any = None
    dynamic_shapes: Any = None
    calibration: Any = None
    validation: Any = None


def capture(name: str, source: Source, schedule: Schedule, files: Files) -> Method:
    model, inputs, origin = source.model, source.inputs, None
    if isinstance(model, Trainable):
        if (origin := model.origin).target.partition(":")[0] != schedule.catalog.context.target:
            raise PasskitError(
                f"The model was trained with the quantizer of {origin.target}. Lower it for that "
                f"target, or prepare it for {schedule.catalog.name}."
            )
        model = finished(model, None if inputs is None else as_call(inputs), toolchain_of(schedule))
    program, example = exported(model, inputs, source.dynamic_shapes)

    def calls(given: Any, purpose: str) -> Any:
        if given is None or (given is False and purpose == "validation"):
            return () if given is None else False
        if paths := paths_in(given):
            return files.read(paths, program, example, purpose)
        return checked_calls(program, example, given, purpose)

    return Method.of(
        *(name, program, example),
        dynamic_shapes=source.dynamic_shapes,
        calibration=calls(source.calibration, "calibration"),
        validation=calls(source.validation, "validation"),
        origin=origin,
    )


def paths_in(data: Any) -> list[Path]:
    """One path or several. None of them, if the data are batches."""
    items = data if isinstance(data, list | tuple) else [data]
    return list(map(Path, items)) if all(isinstance(x, str | PathLike) for x in items) else []


def exported(model: Any, inputs: Any, dynamic_shapes: Any) -> tuple[ExportedProgram, Call]:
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
