"""Batches as the frames of a stream: a model's state carries on from each to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from et_passkit.contracts.errors import PasskitError
from et_passkit.data.calls import Call
from et_passkit.engine import Program, is_tensor, same_shape, shape, value
from et_passkit.engine.forks import weight_nodes
from et_passkit.engine.internals import pytree
from et_passkit.verification.evaluator import CannotRun
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.samples import in_dim_order_of
from et_passkit.verification.work import operations

Feedback = Mapping[int, int]
"""For each flat input that holds state, the position of the output which it gets next."""

Function = Callable[[Sequence[Any]], list[Any]]

_MOST_OPERATIONS = 2e10  # For one run of frames: some seconds.


def checked_feedback(given: Any, program: Program) -> dict[int, int]:
    """With positions that count from the front."""
    if not isinstance(given, Mapping) or not all(type(k) is int for p in given.items() for k in p):
        raise PasskitError(
            f"feedback is {given!r}. Give {{input position: output position}}, as in {{1: 1}}."
        )
    sides = {"input": program.user_inputs(), "output": program.user_outputs()}
    found = {}
    for pair in given.items():
        for position, (side, nodes) in zip(pair, sides.items(), strict=True):
            if position not in range(-len(nodes), len(nodes)) or not is_tensor(nodes[position]):
                raise PasskitError(
                    f"feedback names {side} {position}, which is no tensor of the model. It has "
                    f"{len(nodes)}, counted from 0 with nested ones flattened."
                )
        taken, made = sides["input"][pair[0]], sides["output"][pair[1]]
        if value(taken).dtype != value(made).dtype or not same_shape(shape(taken), shape(made)):
            kinds = (f"{value(node).dtype}{list(shape(node))}" for node in (made, taken))
            raise PasskitError(
                f"feedback gives output {pair[1]} to input {pair[0]}, but one is "
                f"{' and the other '.join(kinds)}. Write {{input position: output position}}."
            )
        found[pair[0] % len(sides["input"])] = pair[1] % len(sides["output"])
    return found


def has_state(program: Program, feedback: Feedback) -> bool:
    return bool(feedback) or any(
        program.state_name(node) in program.mutated for node in weight_nodes(program)
    )


def in_closed_loop(function: Function, feedback: Feedback) -> Function:
    """The first call keeps the state that it is given. Later ones get what the one before made."""
    state: dict[int, Any] = {}

    def call(inputs: Sequence[Any]) -> list[Any]:
        outputs = function([state.get(position, item) for position, item in enumerate(inputs)])
        state.update((taken, outputs[made]) for taken, made in feedback.items())
        return outputs

    return call


def with_float_states(
    program: Program, calls: Sequence[Call], feedback: Feedback
) -> Iterator[Call]:
    """Each with the state that the float model has by then, so that it is right by itself too."""
    model, state = Eager(program), dict[int, torch.Tensor]()
    fakes = list(map(value, program.user_inputs()))
    for count, call in enumerate(calls, 1):
        given, tree = pytree.tree_flatten(call)
        inputs = [state.get(position, item) for position, item in enumerate(given)]
        yield pytree.tree_unflatten(inputs, tree)
        try:
            outputs = model(inputs)
        except CannotRun as error:
            raise PasskitError(
                f"The state cannot be fed back at frame {count}: {error}."
            ) from error
        state = {k: in_dim_order_of(outputs[made], fakes[k]) for k, made in feedback.items()}


def first_frames(model: Eager, calls: Sequence[Call]) -> Sequence[Call]:
    """As long a run as takes some seconds. This calls the model, and so moves its state."""
    work = operations(model, pytree.tree_leaves(calls[0]))
    return calls[: max(int(_MOST_OPERATIONS / max(work, 1)), 2)]
