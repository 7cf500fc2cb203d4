"""Play the methods of a model in order, so that each finds the state which those before it left."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from et_passkit.contracts.errors import PasskitError
from et_passkit.data.calls import Call
from et_passkit.engine import Program, forks
from et_passkit.engine.internals import pytree
from et_passkit.lowering.unit import Method, Unit
from et_passkit.quantization.pt2e import tensors_of
from et_passkit.verification.evaluator import CannotRun
from et_passkit.verification.interpreter import Eager

Snapshot = Callable[[Method], Any]
"""Gives a method's program at one stage of the lowering."""


def earlier_calls(
    method: Method, unit: Unit, validates: bool
) -> list[tuple[Method, Sequence[Call]]]:
    """The methods before one that shares state, each with all that it is called on."""
    names = list(unit.methods)
    earlier = (unit.methods[name] for name in names[: names.index(method.name)] if method.shared)
    return [(m, (validates and m.validation) or m.batches) for m in earlier if m.shared]


def state_before(
    method: Method, unit: Unit, snapshot: Snapshot, validates: bool
) -> dict[str, Tensor]:
    """By the names that ``method`` has for its shared buffers."""
    state: dict[str, Tensor] = {}
    for other, calls in earlier_calls(method, unit, validates):
        program = Program(snapshot(other))
        first = tensors_of(program)
        own = {
            name: state.get(shared, first[name]).detach().reshape(first[name].shape).clone()
            for name, shared in other.shared.items()
        }
        run = Eager(program, stored=own)
        try:
            for call in calls:
                run(pytree.tree_leaves(call))
        except CannotRun as error:
            raise PasskitError(
                f"The method {other.name} cannot be played before it: {error}. Check its inputs."
            ) from error
        state |= {shared: own[name] for name, shared in other.shared.items()}
    return {name: state[shared] for name, shared in method.shared.items() if shared in state}


def starting_from(program: Program, state: dict[str, Tensor]) -> Program:
    if not state:
        return program
    twin = forks.fork(program)
    for node in forks.weight_nodes(twin):
        if (tensor := state.get(str(twin.state_name(node)))) is not None:
            forks.store(twin, node, tensor.reshape(twin.stored(node).shape).clone())
    forks.generate_code(twin)
    return twin


def primed(method: Method, unit: Unit, snapshot: Snapshot, validates: bool) -> Program:
    state = state_before(method, unit, snapshot, validates)
    return starting_from(Program(snapshot(method)), state)


def with_primed_state(unit: Unit) -> Unit:
    """For verification and calibration. None of it ships: the first writer alone sets a buffer."""

    def prime(method: Method, _: Any) -> Method:
        model = primed(method, unit, lambda own: own.model, validates=False).source
        return method.with_model(model)

    return unit.each(prime, unit.methods)
