"""Put a plan into a recipe for ``executorch.export``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from executorch.export import ExportRecipe, LoweringRecipe
from torch.export import ExportedProgram

from et_passkit.api.partitioners import as_plan
from et_passkit.api.plan import schedule_of
from et_passkit.lowering.toolchains import as_pass_list, toolchain_for


def add_to_recipe(recipe: ExportRecipe, target: Any, **plan_options: Any) -> ExportRecipe:
    """A copy of a recipe that also runs passes. ``target`` is a `Plan`, or what `plan` takes."""
    plan = as_plan(target, plan_options)
    lowering = recipe.lowering_recipe or LoweringRecipe()
    resolvers, partitioners = lowering.edge_transform_passes or (), lowering.partitioners or ()

    def edge_passes(method: str, program: ExportedProgram) -> list[Any]:
        """One list, ours first. ExecuTorch would drop all others for a ``PassManager``."""
        theirs = [one for resolve in resolvers for one in as_pass_list(resolve(method, program))]
        own = partitioners.get(method, ()) if isinstance(partitioners, Mapping) else partitioners
        for partitioner in own:
            toolchain = toolchain_for(schedule_of(plan), partitioner)
            theirs = toolchain.backend_passes(program, partitioner, theirs)
        return [*plan.edge_passes(), *theirs]

    lowering = replace(
        lowering,
        edge_transform_passes=[edge_passes],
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
