"""The first stage: from what the user calls a model and its data to a `Unit`."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.data.calls import (
    Call,
    as_call,
    checked_calls,
    on_disk,
    plainly_strided,
    with_distinct_tensors,
)
from et_passkit.data.files import Files
from et_passkit.data.streams import checked_feedback, with_float_states
from et_passkit.engine import Program, arguments, is_tensor, value
from et_passkit.engine.forks import runnable_copy
from et_passkit.engine.internals import copy_on_write, pytree
from et_passkit.engine.ops import is_random, written_as
from et_passkit.engine.program import is_real
from et_passkit.engine.provenance import locate
from et_passkit.engine.sizes import has_plain_strides
from et_passkit.engine.values import dynamic_shapes_of
from et_passkit.lowering.state import with_state_in_buffers
from et_passkit.lowering.toolchains import toolchain_of
from et_passkit.lowering.unit import Method
from et_passkit.planning.schedule import Schedule
from et_passkit.quantization.training import Trainable, finished

Copies = dict[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Source:
    """One method as the user gave it. Its data are batches, or paths."""

    model: Any
    inputs: Any = None
    dynamic_shapes: Any = None
    calibration: Any = None
    validation: Any = None
    feedback: Any = None
    model_options: Any = None
    checks: Any = None


def capture(name: str, source: Source, schedule: Schedule, files: Files, weights: Copies) -> Method:
    """``weights`` has the copies made so far, so that what methods share stays shared."""
    model, inputs, origin = source.model, source.inputs, None
    if isinstance(model, Trainable):
        if (origin := model.origin).target.partition(":")[0] != schedule.catalog.context.target:
            raise PasskitError(
                f"The model was trained with the quantizer of {origin.target}. Lower it for that "
                f"target, or prepare it for {schedule.catalog.name}."
            )
        model = finished(model, None if inputs is None else as_call(inputs), toolchain_of(schedule))
    program, example, dynamic_shapes = exported(model, inputs, source.dynamic_shapes)
    if not isinstance(model, torch.nn.Module) or any(part.training for part in model.modules()):
        _require_inference(Program(program))

    feedback = checked_feedback(
        {} if source.feedback is None else source.feedback, Program(program)
    )
    labels = {}

    def calls(given: Any, purpose: str) -> Any:
        if given is None or (given is False and purpose == "validation"):
            return () if given is None else False
        if paths := paths_in(given):
            found, labels[purpose] = files.read(paths, program, example, purpose)
        else:
            found, labels[purpose] = checked_calls(program, example, [given], purpose)
        return on_disk(with_float_states(Program(program), found, feedback)) if feedback else found

    return Method.of(
        *(name, _with_own_weights(with_state_in_buffers(program), weights), example),
        dynamic_shapes=dynamic_shapes,
        calibration=calls(source.calibration, "calibration"),
        validation=calls(source.validation, "validation"),
        checks=calls(source.checks, "check"),
        labels=labels,
        feedback=feedback,
        origin=origin,
    )


def paths_in(data: Any) -> list[Path]:
    """One path or several. None of them, if the data are batches."""
    items = data if isinstance(data, list | tuple) else [data]
    return list(map(Path, items)) if all(isinstance(x, str | PathLike) for x in items) else []


def exported(model: Any, inputs: Any, shapes: Any) -> tuple[ExportedProgram, Call, Any]:
    """The exported program, with the example call and the dynamic shapes that go with it."""
    if isinstance(model, ExportedProgram):
        if shapes is not None:
            raise PasskitError(
                "An ExportedProgram has its shapes already. Give dynamic_shapes to torch.export."
            )
        if inputs is None and model.example_inputs is None:
            raise PasskitError("The program holds no example inputs. Pass some as inputs.")
        example = plainly_strided(
            Call(*model.example_inputs) if inputs is None else as_call(inputs)
        )
        fakes = filter(is_tensor, (program := Program(model)).user_inputs())
        if all(has_plain_strides(value(node)) for node in fakes):
            return model, example, None
        shapes = dynamic_shapes_of(program, pytree.tree_leaves(example))
        return exported(model.module(check_guards=False), example, shapes)
    if not isinstance(model, torch.nn.Module):
        raise PasskitError(
            f"The model is a {type(model).__name__}. Give a torch.nn.Module or an ExportedProgram."
        )
    if inputs is None:
        raise PasskitError("A module needs example inputs, such as (torch.randn(1, 3, 224, 224),).")
    example = with_distinct_tensors(plainly_strided(given := as_call(inputs)))
    try:
        if example is not given and isinstance(shapes, torch.export.ShapesCollection):
            shapes = shapes.dynamic_shapes(model, *given)  # It knows tensors by their identity.
        return torch.export.export(model, *example, dynamic_shapes=shapes), example, shapes
    except Exception as error:
        raise PasskitError(
            f"torch.export cannot capture the model with these inputs ({one_line(error)}). "
            "Check that model(*inputs) runs, then see what torch.export.draft_export reports."
        ) from error


def _require_inference(program: Program) -> None:
    for node in program.nodes():
        args = arguments(node)
        learns = args.get("training") or args.get("use_input_stats")
        drops = args.get("train", True) and (args.get("p") or args.get("dropout"))
        drops = (drops or args.get("dropout_p") or args.get("training")) and is_random(node)
        if drops or (learns and args.get("running_mean") is not None):
            raise PasskitError(
                f"The model is in train mode, and its {written_as(node)} at "
                f"{locate(node) or node.name} would ship that way. Call model.eval() first."
            )


def _with_own_weights(program: ExportedProgram, copies: Copies) -> ExportedProgram:
    """The user may train on. Memory stays shared until either side is written."""
    twin = runnable_copy(program)
    for tensors in (twin.state_dict, twin.constants):
        for name, tensor in tensors.items():
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_real(tensor):
                if tensor not in copies:
                    copies[tensor] = copy_on_write(tensor)
                tensors[name] = copies[tensor]
    return twin
