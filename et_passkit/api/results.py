"""What becomes of a result of `lower`: `simulator` runs it, and `to_executorch` serialises it."""

from __future__ import annotations

import copy
import warnings
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import ExportedProgram

from et_passkit.accuracy.execution import DELEGATE, delegate_of
from et_passkit.accuracy.simulation import Simulator
from et_passkit.api.plan import Plan
from et_passkit.api.toolchains import toolchain_of
from et_passkit.contracts.errors import PasskitError, PasskitWarning, did_you_mean
from et_passkit.engine.forks import weight_nodes
from et_passkit.engine.program import Program
from et_passkit.planning.target_options import FLASH, SRAM
from et_passkit.reporting.deployment import IO, Firmware

_USERS_FRAME = 4


@dataclass(frozen=True)
class Method:
    """Its program as it was captured, as it was lowered, and as the backend got it."""

    model: ExportedProgram
    lowered: ExportedProgram
    compiled: ExportedProgram
    io: IO


@dataclass(frozen=True)
class Result:
    plan: Plan
    methods: dict[str, Method]


RESULTS: weakref.WeakKeyDictionary[EdgeProgramManager, Result] = weakref.WeakKeyDictionary()


def simulator(edge: EdgeProgramManager, method: str | None = None) -> Simulator:
    """The result of `lower` or `measure`, as a function with the model's own inputs and outputs.

    Args:
        method: Which one, if there are several.
    """
    edge = _unwrapped(edge, "simulator")
    names = sorted(edge.methods)
    name = method or ("forward" if len(names) > 1 else names[0])
    if name not in names:
        raise PasskitError(
            f"The program has no method {name!r}.{did_you_mean(name, names)} "
            f"Give method= as one of {', '.join(names)}."
        )
    if edge not in RESULTS:
        return Simulator(edge.exported_program(name), None)
    own = RESULTS[edge].methods[name]
    return Simulator(own.lowered, own.compiled, io=own.io)


def to_executorch(edge: EdgeProgramManager) -> ExecutorchProgramManager:
    """Serialise a result of `lower` as its target's devices need it, and set ``report.firmware``.

    Unlike ``edge.to_executorch()``, this leaves ``edge`` as it was.
    """
    if (result := RESULTS.get(edge := _unwrapped(edge, "to_executorch"))) is None:
        raise PasskitError(
            "to_executorch takes the very object that lower returned. For another, call its own "
            "method of that name."
        )
    toolchain = toolchain_of(result.plan)
    programs = [Program(method.lowered) for method in result.methods.values()]
    # By default a buffer that the model changes starts as whatever lay in the arena.
    initialised = InitializedMutableBufferPass([n for p in programs for n in _nonzero_state(p)])
    config = ExecutorchBackendConfig([initialised])
    with torch.no_grad():  # Else ExecuTorch cannot write a result of trained weights to a buffer.
        built = toolchain.to_executorch(copy.deepcopy(edge), config)
    plans = built.executorch_program.execution_plan
    delegates = [delegate_of(call) for program in programs for call in program.find({DELEGATE})]
    kernels = {".".join(filter(None, (op.name, op.overload))) for p in plans for op in p.operators}
    result.plan.report.firmware = Firmware(
        pte_bytes=len(built.buffer),
        arena_bytes=max(sum(plan.non_const_buffer_sizes) for plan in plans),
        scratch_bytes=max(map(toolchain.scratch_bytes, delegates), default=0),
        kernels=tuple(sorted(kernels)),
        backends=tuple(sorted({delegate.backend_id for delegate in delegates})),
    )
    return built


def warn_if_too_large(edge: EdgeProgramManager, plan: Plan) -> None:
    """For the sizes of memory that the user has stated."""
    if plan.context.options.keys().isdisjoint((SRAM, FLASH)):
        return
    to_executorch(edge)
    cost, firmware = plan.report.cost, plan.report.firmware
    assert firmware is not None
    sram = (cost and cost.sram_kib) or (firmware.arena_bytes + firmware.scratch_bytes) / 1024
    needs = {
        SRAM: (sram, "Tune with an SRAM limit, use integer buffers, or shrink the input."),
        FLASH: (firmware.pte_bytes / 1024, "Give the weights fewer bits, or shrink the model."),
    }
    for option, (kib, advice) in needs.items():
        if kib > plan.context.options.get(option, kib):
            memory = "SRAM" if option == SRAM else "flash"
            warnings.warn(
                f"The model needs {kib:,.1f} KiB of {memory}, and the board has "
                f"{plan.context.options[option]:,g}. {advice}",
                PasskitWarning,
                stacklevel=_USERS_FRAME,
            )


def _nonzero_state(program: Program) -> list[str]:
    state = (node for node in weight_nodes(program) if program.state_name(node) in program.mutated)
    return [node.name for node in state if program.stored(node).any()]


def _unwrapped(edge: Any, caller: str) -> EdgeProgramManager:
    if isinstance(edge, tuple) and edge and isinstance(edge[0], EdgeProgramManager):
        edge = edge[0]
    if not isinstance(edge, EdgeProgramManager):
        raise PasskitError(
            f"{caller} takes what lower returns, not a {type(edge).__name__}. "
            "Give it the EdgeProgramManager, not the result of its to_executorch."
        )
    return edge
