"""`Simulator`: a lowered program as a function, on the best stand-in for its device."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit.accuracy.execution import (
    DELEGATE,
    METHOD,
    Execution,
    Function,
    can_be_split,
    delegate_of,
    runtime_has,
)
from et_passkit.accuracy.isolation import ToolError, Worker
from et_passkit.contracts.errors import PasskitError, describe
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import value
from et_passkit.engine.program import Program
from et_passkit.quantization.integer_io import as_codes, as_floats
from et_passkit.reporting.deployment import IO
from et_passkit.toolchain import Toolchain
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.samples import input_mismatch

_TOOLCHAINS = "et_passkit.toolchains"  # In a delegate's meta, which its copies keep.
_KERNELS = "et_passkit.reference_kernels"  # In the meta of a graph that the runtime cannot run.
_RUNTIME = "the ExecuTorch runtime"
CALL_SECONDS = 600.0
"""How long one call may take. ResNet-18 takes under four seconds on the slowest simulator."""


def remember_toolchains(program: ExportedProgram, toolchains: Sequence[Toolchain]) -> None:
    """Note on each delegate whom to ask to run it."""
    for toolchain in toolchains:
        if toolchain.has_own_kernels:
            program.graph_module.meta[_KERNELS] = toolchain.simulator
    for call in Program(program).find({DELEGATE}):
        delegate = delegate_of(call)
        ours = {
            _TOOLCHAINS: tuple(toolchains),
            METHOD: toolchains[0].method if toolchains else None,
        }
        delegate.meta = ours | getattr(delegate, "meta", {})


class Simulator:
    """Call it as you call the model. It keeps the model's state from one call to the next.

    Make one with `simulator`. Its process ends when it is dropped, closed, or left by ``with``.
    With ``quantized_io`` it gives codes for codes, and floats for floats.

    Attributes:
        ran_on: What runs the program, and for a fallback, why.
        is_simulated: False if nothing here can run what the vendor's compiler made.
    """

    def __init__(
        self,
        lowered: ExportedProgram,
        fallback: ExportedProgram | None,
        skipped: str = "",
        io: IO | None = None,
    ) -> None:
        self._program = Program(lowered)
        self._io = io if io and io.is_quantized else None
        self._worker: Worker | None = None
        self._run: Function
        try:
            if skipped:
                raise ToolError(skipped)
            self.ran_on, self.is_simulated = self._start(), True
        except ToolError as error:
            self.close()
            if fallback is None:
                raise PasskitError(
                    f"Nothing here can run this program: {error}. The result of lower or measure "
                    "would fall back to PyTorch."
                ) from error
            graph = "quantized" if Program(fallback).is_quantized else "float"
            self.ran_on = f"PyTorch, as the {graph} graph before the backend ({error})"
            self._run, self.is_simulated = Eager(Program(fallback)), False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        spec = self._program.source.call_spec
        flat = _flat_inputs(spec.in_spec, args, kwargs)
        codes = as_codes(flat, self._io.inputs) if self._io else flat
        if problem := input_mismatch(codes, list(map(value, self._program.user_inputs()))):
            raise PasskitError(f"The inputs do not fit the model: {problem}.")
        if self._io and all(map(operator.is_, codes, flat)):
            changed, floats = self.run(as_floats(flat, self._io.inputs))
            outputs = as_codes(floats, self._io.outputs)
        else:
            changed, outputs = self.run(flat)
        with torch.no_grad():
            for position, item in changed.items():
                flat[position].copy_(item)
        return pytree.tree_unflatten(outputs, spec.out_spec)

    def run(self, inputs: Sequence[Any]) -> tuple[dict[int, torch.Tensor], list[Any]]:
        """The new values of the flat inputs that a call changes, and its flat outputs.

        Both are as the float model has them.
        """
        inputs = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), list(inputs))
        io = self._io if self.is_simulated else None
        try:
            results = self._run(as_codes(inputs, io.inputs) if io else inputs)
        except ToolError as error:
            raise ToolError(f"The program failed on {self.ran_on}: {error}") from error
        if isinstance(self._run, Eager):
            return self._run.changed_inputs, results
        names, targets = [n.name for n in self._program.user_inputs()], self._program.write_backs()
        changed = [names.index(name) for name in targets if name in names]
        outputs = results[-targets.count(None) :]
        floats = as_floats(outputs, io.outputs) if io else outputs
        return dict(zip(changed, results, strict=False)), floats

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Simulator on {self.ran_on}>"

    def _start(self) -> str:
        if kernels := self._program.module.meta.get(_KERNELS):
            self._worker = self._run = Worker(Execution(self._program, {}, True), CALL_SECONDS)
            return kernels
        calls = self._program.find({DELEGATE})
        found = {call: _runner(call) for call in calls}
        simulated = {call: own for call, (own, _) in found.items() if own}
        self._worker = self._run = Worker(_Server(self._program, simulated), CALL_SECONDS)
        rest = self._worker(None)
        return " and ".join(dict.fromkeys([*filter(None, (n for _, n in found.values())), rest]))


class _Server:
    """Lives in the worker. Its first call loads the program, and says what runs the CPU's part."""

    _execution: Execution

    def __init__(self, program: Program, simulated: dict[Node, Toolchain]) -> None:
        self._program, self._simulated = program, simulated

    def __call__(self, inputs: Sequence[Any] | None) -> Any:
        if inputs is not None:
            return self._execution(inputs)
        program, simulated = self._program, self._simulated
        try:
            if simulated and not can_be_split(program, simulated):
                raise PasskitError("the program cannot be cut at its delegates")
            self._execution = Execution(program, simulated)
            return _RUNTIME
        except Exception as error:
            if not simulated or len(simulated) < len(program.find({DELEGATE})):
                raise PasskitError(f"{_RUNTIME} cannot load it: {describe(error)}") from error
            self._execution = Execution(program, simulated, in_pytorch=True)
            return f"PyTorch for the CPU's operators ({describe(error)})"


def _runner(call: Node) -> tuple[Toolchain | None, str]:
    """The toolchain that runs a delegate, or None for the runtime; and the simulator's name."""
    delegate, reasons = delegate_of(call), []
    toolchains = getattr(delegate, "meta", {}).get(_TOOLCHAINS, ())
    with_run = [one for one in toolchains if type(one).run is not Toolchain.run]
    for toolchain in with_run:
        if not (reason := toolchain.cannot_run(delegate)):
            return toolchain, toolchain.simulator or f"{toolchain.context.target}'s simulator"
        reasons.append(reason)
    if not runtime_has(delegate):
        raise ToolError(next(iter(reasons), f"nothing here runs {delegate.backend_id}"))
    return None, " and ".join(t.simulator for t in toolchains if t.simulator and t not in with_run)


def _flat_inputs(spec: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    positional, keywords = pytree.tree_unflatten([None] * spec.num_leaves, spec)
    if len(args) != len(positional) or kwargs.keys() != keywords.keys():
        raise PasskitError(
            f"The model was lowered with {len(positional)} positional inputs and the keywords "
            f"{list(keywords)}, not with {len(args)} and {list(kwargs)}. Call it as it was lowered."
        )
    try:
        return spec.flatten_up_to((args, {name: kwargs[name] for name in keywords}))
    except ValueError as error:
        raise PasskitError(f"The inputs are not nested as the example's were: {error}") from error
