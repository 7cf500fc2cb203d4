"""Serialise so that the runtime accepts views of dynamic size.

A view lies where its base does, but ExecuTorch bounds each of its sizes alone. Splitting ``h``
into ``h // 2`` and 2 can give a bound far above the base's, which reaches past the arena's end.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager, schema
from executorch.exir.tensor import get_scalar_type

Serialise = Callable[[ExecutorchBackendConfig], ExecutorchProgramManager]


def with_views_that_fit(
    serialise: Serialise, config: ExecutorchBackendConfig
) -> ExecutorchProgramManager:
    """Views become copies only where the program would not load otherwise."""
    built = serialise(config)
    if any(map(_overruns_arena, built.executorch_program.execution_plan)):
        return serialise(replace(config, remove_view_copy=False))
    return built


def _overruns_arena(plan: schema.ExecutionPlan) -> bool:
    tensors = (item.val for item in plan.values if isinstance(item.val, schema.Tensor))
    return any(
        place.memory_offset + math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize
        > plan.non_const_buffer_sizes[place.memory_id]
        for tensor in tensors
        if tensor.shape_dynamism == schema.TensorShapeDynamism.DYNAMIC_BOUND
        and (place := tensor.allocation_info)
    )
