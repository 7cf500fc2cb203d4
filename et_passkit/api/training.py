"""`prepare_qat`: the pipeline as far as calibration, and then a module to train."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from et_passkit.api.partitioners import as_plan
from et_passkit.api.plan import schedule_of
from et_passkit.api.tasks import read
from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import AUTO, INT8, canonical
from et_passkit.data.calls import copied
from et_passkit.engine.process import contained
from et_passkit.engine.program import Program
from et_passkit.lowering.capturing import Source
from et_passkit.lowering.pipeline import calibrate, pre_quant, run_stretch
from et_passkit.lowering.request import Request
from et_passkit.quantization.training import Origin, Trainable


@contained
def prepare_qat(
    model: torch.nn.Module | ExportedProgram,
    inputs: Any,
    target: Any,
    *,
    quantizer: Any = INT8,
    overrides: Mapping[str | type, str] | None = None,
    calibration: Iterable[Any] | None = None,
    **plan_options: Any,
) -> torch.nn.Module:
    """A copy of a model that has the speed rewrites, and rounds as the target will. Train it.

    It is captured in eval mode: batch norms are folded into their layers, and dropout is off.

    Args:
        inputs: Those of the program that will ship. Training may use batches of any size.
        quantizer: As for `lower`, like the others, except that ``"auto"`` is not taken.
        calibration: Batches from which the ranges start. By default the example alone.
    """
    plan = as_plan(target, plan_options)
    if isinstance(quantizer, str) and canonical(quantizer) == AUTO:
        raise PasskitError("Training needs fixed widths. Give a preset, and overrides for layers.")
    if isinstance(model, Trainable) or (
        isinstance(model, ExportedProgram) and Program(model).is_quantized
    ):
        raise PasskitError("The model is quantized or prepared already. Give its float form.")
    if isinstance(model, torch.nn.Module):
        model = _in_eval_mode(model)
    start = Request((), quantizer, overrides, is_trial=True)  # Training moves the ranges.
    task = read(plan, Source(model, inputs, None, calibration), start)
    (method,) = task.unit.methods.values()
    if not any(weight.requires_grad for weight in method.model.parameters()):
        raise PasskitError("The model has no weight to train. Call its requires_grad_() first.")
    request = replace(task.request.of(method.name), targets=(schedule_of(plan),))
    if (observed := run_stretch(method, request, pre_quant, calibrate).observed) is None:
        raise PasskitError("Nothing would be quantized. Give a quantizer, such as 'int8'.")
    passes = tuple(step.name for step in plan.steps)
    # The copy has weights of its own, which an optimizer may write to.
    module = copy.deepcopy(observed.module.module)
    return Trainable(module, copied(method.example), Origin(plan.target, request.preset, passes))


def _in_eval_mode(model: torch.nn.Module) -> torch.nn.Module:
    return copy.deepcopy(model).eval() if any(m.training for m in model.modules()) else model
