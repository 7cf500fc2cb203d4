"""Compare a program with the eager model that it came from, independently of verification."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import executorch.kernels.quantized  # noqa: F401  Registers the runtime's quantize kernels.
import torch
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from torch.export import ExportedProgram

from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program

_CALLS = 3
_RELATIVE = {torch.float16: 4e-3, torch.bfloat16: 3e-2}


def on_runtime(edge: EdgeProgramManager) -> Callable[..., list[Any]]:
    """Serialise a program and load it. The function gives a list of outputs and keeps state."""
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])])
    # to_executorch edits the program that it is called on.
    program = Runtime.get().load_program(copy.deepcopy(edge).to_executorch(config).buffer)
    method = program.load_method("forward")

    def call(*inputs: Any, _keep_alive: object = program) -> list[Any]:
        return _copied(method.execute(pytree.tree_leaves(inputs)))

    return call


def assert_same_meaning(
    model: torch.nn.Module, result: ExportedProgram | EdgeProgramManager, inputs: Sequence[Any]
) -> None:
    """Outputs and mutated inputs agree over several calls.

    An ``ExportedProgram`` runs as a module, an ``EdgeProgramManager`` on ExecuTorch's runtime.
    """
    reference = copy.deepcopy(model)
    as_module = isinstance(result, ExportedProgram)
    run = _as_module(result) if as_module else on_runtime(result)
    for call in range(1, _CALLS + 1):
        ours, theirs = _copied(inputs), _copied(inputs)
        with torch.no_grad():
            expected = pytree.tree_leaves(reference(*theirs))
            actual = pytree.tree_leaves(run(*ours))
        if as_module:
            expected, actual = (
                expected + pytree.tree_leaves(theirs),
                actual + pytree.tree_leaves(ours),
            )
        else:
            actual = actual[-len(expected) :]  # The runtime returns mutated inputs first.
        where = "in the module" if as_module else "on the runtime"
        for position, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
            _assert_close(wanted, got, f"Result {position} of call {call} differs {where}")


def _as_module(program: ExportedProgram) -> torch.nn.Module:
    """A module that will not change the program's state."""
    module = program.module(check_guards=False)
    return copy.deepcopy(module) if Program(program).mutated else module


def _assert_close(expected: Any, actual: Any, message: str) -> None:
    rtol = atol = 0.0
    if isinstance(expected, torch.Tensor) and expected.is_floating_point() and expected.numel():
        rtol = _RELATIVE.get(expected.dtype, 1e-4)
        atol = rtol * float(expected.float().nan_to_num(0, 0, 0).abs().mean())
    torch.testing.assert_close(
        actual,
        expected,
        rtol=rtol,
        atol=atol,
        equal_nan=True,
        msg=lambda text: f"{message}: {text}",
    )


def _copied(values: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, values)
