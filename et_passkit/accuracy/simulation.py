"""`Simulator`: a lowered program as a function, on the best stand-in for its device."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from et_passkit.accuracy import execution
from et_passkit.accuracy.execution import DELEGATE, Execution, Function, Simulated
from et_passkit.accuracy.isolation import CAN_FORK, ToolError, Worker
from et_passkit.contracts.errors import PasskitError
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import value
from et_passkit.engine.program import Program
from et_passkit.quantization.integer_io import as_codes, as_floats
from et_passkit.reporting.deployment import IO
from et_passkit.toolchain.parts import DelegateSimulator, LoweredMethod, ProgramSimulator
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.samples import input_mismatch

Device = DelegateSimulator | ProgramSimulator
RUNTIME = "the ExecuTorch runtime"
STAND_IN = "PyTorch for the CPU's operators (the program cannot be cut at its delegates)"
CALL_SECONDS = 600.0
"""How long one call may take. ResNet-18 takes under four seconds on the slowest simulator."""


class _NoSimulator(Exception):
    """Nothing here runs one of the delegates, which is no fault of the program."""


class RuntimeSimulator(ProgramSimulator):
    """The ``.pte`` on ExecuTorch's runtime. A subclass may name the emulator that this loads."""

    description = RUNTIME

    def load(self, method: LoweredMethod) -> Function:
        return execution.on_runtime(method, CAN_FORK)

    def cannot_run(self, method: LoweredMethod) -> str | None:
        return _lacking(execution.delegates_of(Program(method.program)))


class PyTorchSimulator(ProgramSimulator):
    """For a program without delegates, whose kernels are on the device and defined in PyTorch."""

    description = "the kernels' definitions in PyTorch"

    def load(self, method: LoweredMethod) -> Function:
        return Execution(Program(method.program), {}, in_pytorch=True)


@dataclass(frozen=True)
class Carried:
    """How a model nests its own inputs and outputs, and the state in the ports after them.

    Attributes:
        names: Of that state. Methods that share it have the same.
    """

    in_spec: Any
    out_spec: Any
    state: Sequence[torch.Tensor]
    names: Sequence[str]


class Simulator:
    """Call it as you call the model. It keeps the model's state from one call to the next.

    Make one with `simulator`. Its process ends when it is dropped, closed, or left by ``with``.
    With ``quantized_io`` it gives codes for codes, and floats for floats. Where buffers have
    become ports, it feeds them back itself, unless it is given them too.

    Attributes:
        ran_on: What runs the program, and for a fallback, why.
        is_simulated: False if nothing here can run what the vendor's compiler made.
    """

    def __init__(
        self,
        method: LoweredMethod,
        devices: Sequence[Device] = (),
        io: IO | None = None,
        skipped: str = "",
        carried: Carried | None = None,
    ) -> None:
        self._carried = carried
        self._program, fallback = Program(method.program), method.source
        self._io = io if io and io.is_quantized else None
        self._worker: Worker | None = None
        self._run: Function
        try:
            if skipped:
                raise _NoSimulator(skipped)
            self.ran_on, self.is_simulated = self._start(method, devices), True
        except ToolError as error:
            self.close()
            raise ToolError(f"The program does not load: {error}") from error
        except _NoSimulator as error:
            if fallback is None:
                raise PasskitError(
                    f"Nothing here can run this program: {error}. The result of lower or measure "
                    "would fall back to PyTorch."
                ) from error
            graph = "quantized" if Program(fallback).is_quantized else "float"
            self.ran_on = f"PyTorch, as the {graph} graph before the backend ({error})"
            self._run, self.is_simulated = Eager(Program(fallback)), False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        carried, count = self._carried, len(self._program.user_inputs())
        if carried is None or len(pytree.tree_leaves((args, kwargs))) == count:
            return self._call(args, kwargs)
        state = carried.state
        flat = [*_flat_inputs(carried.in_spec, args, kwargs), *state]
        outputs = self._call(tuple(flat), {})
        self._carried = replace(carried, state=outputs[-len(state) :])
        return pytree.tree_unflatten(outputs[: -len(state)], carried.out_spec)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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

    def _start(self, method: LoweredMethod, devices: Sequence[Device]) -> str:
        simulated, reasons = {}, []
        for call in self._program.find({DELEGATE}):
            for device in (d for d in devices if isinstance(d, DelegateSimulator)):
                if not (reason := device.cannot_run(execution.delegate_of(call))):
                    simulated[call] = device
                    break
                reasons.append(reason)
        whole = next((d for d in devices if isinstance(d, ProgramSimulator)), None)
        rest = [call for call in self._program.find({DELEGATE}) if call not in simulated]
        if whole and not simulated:
            lacking = whole.cannot_run(method)
        else:
            lacking = _lacking(map(execution.delegate_of, rest))
        if lacking:
            raise _NoSimulator(next(iter(reasons), lacking))
        if simulated and rest and not execution.can_be_split(self._program, simulated):
            raise _NoSimulator("the program cannot be cut at its delegates")
        self._worker = self._run = Worker(_Server(method, simulated, whole), CALL_SECONDS)
        names = [*(device.description for device in simulated.values()), self._worker(None)]
        return " and ".join(dict.fromkeys(names))


@dataclass
class _Server:
    """Lives in the worker. Its first call loads the program, and says what runs the CPU's part."""

    method: LoweredMethod
    simulated: Simulated
    whole: ProgramSimulator | None

    def __call__(self, inputs: Sequence[Any] | None) -> Any:
        return self._load() if inputs is None else list(self._run(inputs))

    def _load(self) -> str:
        program, simulated, name = Program(self.method.program), self.simulated, self.method.name
        self._run: Callable[[Sequence[Any]], Sequence[Any]]
        if simulated:
            in_pytorch = not execution.can_be_split(program, simulated)
            self._run = Execution(program, simulated, in_pytorch, name)
            return STAND_IN if in_pytorch else RUNTIME
        if self.whole:
            self._run = self.whole.load(self.method)
            return self.whole.description
        self._run = execution.on_runtime(
            execution.plain_method(self.method.program, name), CAN_FORK
        )
        return RUNTIME


def _lacking(delegates: Iterable[Any]) -> str | None:
    unknown = (one.backend_id for one in delegates if not execution.runtime_has(one))
    return next((f"nothing here runs {backend}" for backend in unknown), None)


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
