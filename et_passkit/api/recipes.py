"""Put a plan into a recipe for ``executorch.export``."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from executorch.export import ExportRecipe, LoweringRecipe

from et_passkit.api.lowering import as_plan


def add_to_recipe(recipe: ExportRecipe, target: Any, **plan_options: Any) -> ExportRecipe:
    """A copy of a recipe that also runs passes. ``target`` is a `Plan`, or what `plan` takes."""
    plan = as_plan(target, plan_options)
    lowering = recipe.lowering_recipe or LoweringRecipe()
    lowering = replace(
        lowering,
        edge_transform_passes=[
            *(lowering.edge_transform_passes or ()),
            lambda method, program: plan.edge_passes(),
        ],
        edge_compile_config=plan.compile_config(lowering.edge_compile_config),
    )
    quantization = recipe.quantization_recipe
    if quantization and quantization.quantizers:
        passes = [plan.pre_quant, *(quantization.pre_prepare_passes or ())]
        quantization = replace(quantization, pre_prepare_passes=passes)
        return replace(recipe, lowering_recipe=lowering, quantization_recipe=quantization)
    return replace(
        recipe,
        lowering_recipe=lowering,
        aten_transform_passes=[
            lambda method, program: plan.pre_quant(program),
            *(recipe.aten_transform_passes or ()),
        ],
    )
