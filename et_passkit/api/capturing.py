"""From what the user calls a model to an exported program and its example call."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram

from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.quantization.calibration import Call, as_call
from et_passkit.quantization.training import Trainable, finished


def capture(model: Any, inputs: Any, dynamic_shapes: Any) -> tuple[ExportedProgram, Call]:
    """The exported program, and the example call that goes with it."""
    if isinstance(model, Trainable):
        model = finished(model, None if inputs is None else as_call(inputs))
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
