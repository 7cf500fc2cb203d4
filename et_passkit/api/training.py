"""`prepare_qat`, and what `lower` must know of its result."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from et_passkit.api.capturing import capture
from et_passkit.api.compiling import Compiler
from et_passkit.api.partitioners import as_plan
from et_passkit.api.plan import Plan, pipeline_of
from et_passkit.api.quantizing import quantizer_name, scheme_of
from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import AUTO, INT8, canonical
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.quantization.calibration import calibration_calls, copied
from et_passkit.quantization.pt2e import observe
from et_passkit.quantization.training import TRAINED, Origin, Trainable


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
    given = {"quantizer": quantizer, "overrides": overrides, "calibration": None, "min_sqnr_db": 0}
    if (name := quantizer_name(given, plan)) == AUTO:
        raise PasskitError("Training needs fixed widths. Give a preset, and overrides for layers.")
    if isinstance(model, torch.nn.Module) and not isinstance(model, Trainable):
        model = _in_eval_mode(model)
    program, example = capture(model, inputs, None)
    if Program(program).is_quantized:
        raise PasskitError("The model is quantized or prepared already. Give its float form.")
    if not any(weight.requires_grad for weight in program.parameters()):
        raise PasskitError("The model has no weight to train. Call its requires_grad_() first.")
    compiler = Compiler(plan, scheme_of(name, overrides, program, plan) if name else quantizer)
    with compiler.toolchain.session():
        if (annotating := compiler.new_quantizer()) is None:
            raise PasskitError("Nothing would be quantized. Give a quantizer, such as 'int8'.")
        rewritten = compiler.plan.pre_quant(program, pytree.tree_leaves(example))
        observed, _ = observe(
            rewritten, annotating, calibration_calls(program, example, calibration)
        )
    origin = Origin(plan.target, name, tuple(step.name for step in compiler.plan.steps))
    # The copy has weights of its own, which an optimizer may write to.
    return Trainable(copy.deepcopy(observed), copied(example), origin)


def _in_eval_mode(model: torch.nn.Module) -> torch.nn.Module:
    return copy.deepcopy(model).eval() if any(m.training for m in model.modules()) else model


def after_training(program: ExportedProgram, plan: Plan, given: dict[str, Any]) -> bool:
    """Whether a program comes from `prepare_qat`. Refuses what would undo that."""
    if (origin := program.graph_module.meta.get(TRAINED)) is None:
        return False
    if origin.target.partition(":")[0] != plan.context.target:
        raise PasskitError(
            f"The model was trained with the quantizer of {origin.target}. Lower it for that "
            f"target, or prepare it for {plan.target}."
        )
    quantizer = given["quantizer"]
    is_same = quantizer is None or (
        isinstance(quantizer, str) and canonical(quantizer) == origin.quantizer
    )
    if not is_same or given["overrides"] or given["calibration"] is not None:
        raise PasskitError(
            "Training has set the model's scales. Leave out quantizer, overrides and calibration."
        )
    pipeline_of(plan).missed.update(origin.passes)
    return True
