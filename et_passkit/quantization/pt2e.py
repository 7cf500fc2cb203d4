"""PT2E quantization that leaves the caller's model, state and data as they were."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from et_passkit.contracts.errors import PasskitError
from et_passkit.engine import internals
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import value
from et_passkit.engine.program import Program
from et_passkit.engine.values import dynamic_shapes_of
from et_passkit.verification.samples import input_mismatch


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def quantize(
    program: ExportedProgram,
    example: Call,
    quantizer: Any,
    calibration: Iterable[Any] | None,
    dynamic_shapes: Any,
) -> ExportedProgram:
    # With its guards, the module holds a call_module that some vendors' passes reject.
    module = program.module(check_guards=False)
    initial = {name: attrgetter(name)(module) for name in _mutated_state(module)}
    # Calibration changes state, and Qualcomm's quantizer clips infinite constants in place.
    read = (str(node.target) for node in module.graph.find_nodes(op="get_attr"))
    stored = {name: attrgetter(name)(module) for name in read}
    _set_copies(module, {n: t for n, t in stored.items() if isinstance(t, torch.Tensor)})
    observed = prepare_pt2e(module, quantizer)
    with torch.no_grad():
        for args, kwargs in _calls(program, example, calibration):
            observed(*_copied(args), **_copied(kwargs))
    converted = convert_pt2e(observed)
    _set_copies(converted, {n: t for n, t in initial.items() if n in _mutated_state(converted)})
    if dynamic_shapes is None:
        dynamic_shapes = dynamic_shapes_of(Program(program), pytree.tree_leaves(example))
    return torch.export.export(converted, *example, dynamic_shapes=dynamic_shapes)


def _mutated_state(module: torch.fx.GraphModule) -> frozenset[str]:
    program = Program(module)
    return program.mutated - {node.name for node in program.user_inputs()}


def _set_copies(module: torch.nn.Module, state: dict[str, torch.Tensor]) -> None:
    for name, tensor in state.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, internals.copy_on_write(tensor))


def _copied(inputs: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, inputs)


def _calls(
    program: ExportedProgram, example: Call, batches: Iterable[Any] | None
) -> Iterator[Call]:
    if batches is None:
        yield example
        return
    if isinstance(batches, torch.Tensor):
        raise PasskitError("calibration is one tensor. Give a list of batches, such as [tensor].")
    expected = [value(node) for node in Program(program).user_inputs()]
    count = 0
    for count, batch in enumerate(batches, 1):
        call = as_call(batch)
        if problem := input_mismatch(pytree.tree_leaves(call), expected):
            raise PasskitError(
                f"Calibration batch {count} does not fit the model: {problem}. "
                "Each batch is a tuple like the example inputs, without labels."
            )
        yield call
    if not count:
        raise PasskitError("calibration is empty. Give some batches, or None to use the example.")


def as_call(inputs: Any) -> Call:
    """Positional inputs, one input alone, or a dictionary of keyword inputs."""
    if isinstance(inputs, Call):
        return inputs
    if isinstance(inputs, Mapping):
        return Call((), dict(inputs))
    return Call(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})
