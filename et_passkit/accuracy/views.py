"""Serialise so that the runtime's views are right. A view lies where its base was planned.

ExecuTorch bounds each of its sizes alone. Splitting ``h`` into ``h // 2`` and 2 can give a bound
far above the base's, which reaches past the arena's end. And a result of ``cond`` lies elsewhere.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager, memory, schema
from executorch.exir.tensor import get_scalar_type

from et_passkit.engine.branches import graph_modules, is_chosen_result

Serialise = Callable[[ExecutorchBackendConfig], ExecutorchProgramManager]


def with_views_that_fit(
    serialise: Serialise, config: ExecutorchBackendConfig
) -> ExecutorchProgramManager:
    """Views become copies only where the program would be wrong or would not load otherwise."""
    built = serialise(config)
    plans = built.executorch_program.execution_plan
    if any(map(_overruns_arena, plans)) or _views_a_chosen_result(built):
        return serialise(replace(config, remove_view_copy=False))
    return built


def _views_a_chosen_result(built: ExecutorchProgramManager) -> bool:
    return any(
        is_chosen_result(view.args[0])
        for name in built.methods
        for module in graph_modules(built.exported_program(name).graph_module)
        for view in module.graph.find_nodes(op="call_function", target=memory.view)
    )


def _overruns_arena(plan: schema.ExecutionPlan) -> bool:
    tensors = (item.val for item in plan.values if isinstance(item.val, schema.Tensor))
    return any(
        place.memory_offset + math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize
        > plan.non_const_buffer_sizes[place.memory_id]
        for tensor in tensors
        if tensor.shape_dynamism == schema.TensorShapeDynamism.DYNAMIC_BOUND
        and (place := tensor.allocation_info)
    )
