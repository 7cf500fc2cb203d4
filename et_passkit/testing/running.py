"""Compare a program with the eager model that it came from, independently of verification."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram

from et_passkit.accuracy import execution
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program

_CALLS = 3  # Enough to show whether state accumulates.
# The runtime's kernels add in other orders than PyTorch's, and some approximate. These are four
# units in the last place in half precision, and half of float32's digits.
_RELATIVE, _RELATIVE_OF_WIDE_FLOATS = {torch.float16: 4e-3, torch.bfloat16: 3e-2}, 1e-4
# Past those, the model is rerun with its floats moved by some units in the last place.
_TRIALS, _UNITS = 4, 8
_OUTLIER_RATIO = 8  # The largest of a million normal errors is about seven times their median.


def on_runtime(edge: EdgeProgramManager) -> Callable[..., list[Any]]:
    """Serialise a program and load it. The function gives a list of outputs and keeps state."""
    run = execution.on_runtime(execution.plain_method(edge.exported_program()))
    return lambda *inputs: run(pytree.tree_leaves(inputs))


def assert_same_meaning(
    model: torch.nn.Module,
    result: ExportedProgram | EdgeProgramManager,
    inputs: Sequence[Any],
    *,
    approximates: float = 0.0,
) -> None:
    """Outputs and mutated inputs agree over several calls.

    An ``ExportedProgram`` runs as a module, an ``EdgeProgramManager`` on ExecuTorch's runtime.
    ``approximates`` is a relative error to allow beside rounding.
    """
    as_module = isinstance(result, ExportedProgram)
    where = "in the module" if as_module else "on the runtime"
    expected = _results(copy.deepcopy(model), inputs, with_inputs=as_module)
    run = _as_module(result) if as_module else on_runtime(result)
    disturbed = functools.cache(lambda: _disturbed(model, inputs, as_module))
    for call, actual in enumerate(_results(run, inputs, with_inputs=as_module)):
        actual = actual[-len(expected[call]) :]  # The runtime returns mutated inputs first.
        for position, (wanted, got) in enumerate(zip(expected[call], actual, strict=True)):
            message = f"Result {position} of call {call + 1} differs {where}"
            try:
                _assert_close(wanted, got, message, approximates, 0)
            except AssertionError:
                others = [trial[call][position] for trial in disturbed()]
                _assert_close(wanted, got, message, approximates, _spread(wanted, others))


def _results(run: Callable[..., Any], inputs: Sequence[Any], with_inputs: bool) -> list[list[Any]]:
    """For each of some calls, its outputs, and what it left of its inputs."""
    calls = []
    for _ in range(_CALLS):
        given = _copied(inputs)
        with torch.no_grad():
            outputs = _copied(pytree.tree_leaves(run(*given)))
        calls.append(outputs + pytree.tree_leaves(given) * with_inputs)
    return calls


def _disturbed(model: torch.nn.Module, inputs: Sequence[Any], with_inputs: bool) -> list[Any]:
    """The `_results` of some copies of the model, with the last bits of all floats changed."""
    generator, trials = torch.Generator().manual_seed(0), []
    for _ in range(_TRIALS):
        twin, given = copy.deepcopy(model), _copied(inputs)
        for tensor in (*twin.parameters(), *pytree.tree_leaves(given)):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                signs = torch.randint(2, tensor.shape, generator=generator) * 2 - 1
                units = 1 if tensor.itemsize < 4 else _UNITS
                tensor.detach().add_(
                    tensor.detach() * signs * units * torch.finfo(tensor.dtype).eps
                )
        trials.append(_results(twin, given, with_inputs))
    return trials


def _spread(expected: Any, others: Sequence[Any]) -> float:
    """How far the model's own rounding moves a result.

    A step function may move a few elements by far more, and must not excuse all the others.
    """
    if not (isinstance(expected, torch.Tensor) and expected.is_floating_point()):
        return 0.0
    alike = [(other - expected).abs() for other in others if other.shape == expected.shape]
    moved = torch.stack(alike).amax(0).nan_to_num(0, 0, 0) if alike else expected.new_zeros(0)
    moved = moved[moved > 0].float()
    return min(2 * float(moved.max()), _OUTLIER_RATIO * float(moved.median())) if len(moved) else 0


def _as_module(program: ExportedProgram) -> torch.nn.Module:
    """A module that will not change the program's state."""
    module = program.module(check_guards=False)
    return copy.deepcopy(module) if Program(program).mutated else module


def _assert_close(
    expected: Any, actual: Any, message: str, approximates: float, spread: float
) -> None:
    rtol = atol = 0.0
    if isinstance(expected, torch.Tensor) and expected.is_floating_point() and expected.numel():
        rtol = _RELATIVE.get(expected.dtype, _RELATIVE_OF_WIDE_FLOATS) + approximates
        atol = rtol * float(expected.float().nan_to_num(0, 0, 0).abs().mean()) + spread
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
