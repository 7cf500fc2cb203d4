"""The memory that ExecuTorch's runtime takes for a serialised program, from its execution plans."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from executorch.exir import schema

from et_passkit.reporting.deployment import PlannedBuffer, aligned

_SHARED_ID = 2  # Where the memory planner puts the buffers that methods share.
_PER_ARGUMENT = 40  # A TensorMeta and a dim order, while a kernel is looked up.
_PER_DELEGATE = 512  # For a backend's handle.


def planned_buffers(
    plans: Sequence[schema.ExecutionPlan], shares_state: bool
) -> dict[str, tuple[PlannedBuffer, ...]]:
    """In one arena. Methods cannot take turns with a buffer, which holds state and ports."""
    sizes = {plan.name: dict(enumerate(plan.non_const_buffer_sizes[1:], 1)) for plan in plans}
    end = aligned(max(own.get(_SHARED_ID, 0) for own in sizes.values())) if shares_state else 0
    placed = {}
    for name, own in sizes.items():
        buffers = []
        for number, size in own.items():
            is_shared = shares_state and number == _SHARED_ID
            buffers.append(PlannedBuffer(size, 0 if is_shared else end, is_shared))
            end += 0 if is_shared else aligned(size)
        placed[name] = tuple(buffers)
    return placed


def kernels_scratch(plan: schema.ExecutionPlan) -> int:
    """The most that one kernel takes from the temporary allocator, to be found or to run."""
    needs = [0]
    for call in (one for one in _instructions(plan) if isinstance(one, schema.KernelCall)):
        arguments = [plan.values[index].val for index in call.args]
        own = _TEMPORARY.get(plan.operators[call.op_index].name)
        needs += [_PER_ARGUMENT * len(arguments), own(*arguments) if own else 0]
    return max(needs)


def _topk(x: schema.Tensor, k: object, dim: schema.Int, *_: object) -> int:
    """A queue of pairs of a value and an index."""
    return 16 * (x.sizes or [1])[dim.int_val]


def _bicubic_antialiased(x: schema.Tensor, *others: schema.Tensor) -> int:
    """A plane with its rows resized, and each axis's windows and weights, bounded in doubles."""
    old, new = x.sizes[2:], others[-1].sizes[2:]
    taps = sum(b * (2 * math.ceil(2 * max(a / b, 1)) + 4) for a, b in zip(old, new, strict=True))
    return 8 * (old[0] * new[1] + taps)


_TEMPORARY: dict[str, Callable[..., int]] = {
    "aten::topk": _topk,
    "aten::_upsample_bicubic2d_aa": _bicubic_antialiased,
}


def runtime_bytes(plans: Sequence[schema.ExecutionPlan], pointer: int) -> int:
    """A bound on what loading the methods takes from the method allocator, by a pointer's size."""
    blocks = (block for plan in plans for block in _allocations(plan, pointer))
    return aligned(sum(aligned(block, 8) for block in blocks))


def _allocations(plan: schema.ExecutionPlan, pointer: int) -> Iterator[int]:
    """Those of ``Method::init``. The firmware's test fails if a runtime takes more."""
    yield from (16 * len(plan.values), len(plan.inputs))
    for item in (entry.val for entry in plan.values):
        if isinstance(item, schema.Tensor):
            yield from (7 * pointer + 8, 4 * len(item.sizes))
            if item.shape_dynamism != schema.TensorShapeDynamism.STATIC:
                yield from (4 * len(item.sizes), len(item.sizes))
        elif isinstance(item, schema.IntList | schema.TensorList | schema.OptionalTensorList):
            each = 8 if isinstance(item, schema.IntList) else 2 * pointer
            yield from (pointer * len(item.items), each * len(item.items), 3 * pointer)
        elif isinstance(item, schema.BoolList | schema.DoubleList | schema.String):
            yield 2 * pointer
    for delegate in plan.delegates:
        yield from (_PER_DELEGATE, 16 * pointer, 3 * pointer * len(delegate.compile_specs))
    for chain in plan.chains:
        yield from (count * pointer * len(chain.instructions) for count in (1, 2))
        yield 4 * pointer
    yield from (pointer * len(getattr(one, "args", ())) for one in _instructions(plan))


def _instructions(plan: schema.ExecutionPlan) -> Iterator[object]:
    return (instruction.instr_args for chain in plan.chains for instruction in chain.instructions)
