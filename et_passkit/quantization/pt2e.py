"""The steps of PT2E quantization. They leave the caller's model, state and data as they were."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from et_passkit.data.calls import Call, copied
from et_passkit.engine import forks, internals
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.toolchain.base import Toolchain

OBSERVED_AS = "et_passkit.observed_as"
"""The key of an input's ``meta`` with a function, whose result the observers see in its place."""


@dataclass(frozen=True)
class Pt2e:
    """A quantizer, with its vendor's way to prepare and convert."""

    toolchain: Toolchain
    quantizer: Any

    def observed(self, floats: Program, calls: Iterable[Call]) -> Program:
        """A calibrated module with tensors of its own."""
        # Calibration changes state, and Qualcomm's quantizer clips infinite constants in place.
        own = with_tensors(floats, tensors_of(floats))
        forks.generate_code(own)
        shown = [node.meta.pop(OBSERVED_AS, lambda item: item) for node in own.user_inputs()]
        module = self.toolchain.prepare_pt2e(own.module, self.quantizer)
        with torch.no_grad():
            for leaves, tree in map(pytree.tree_flatten, map(copied, calls)):
                items = [show(item) for show, item in zip(shown, leaves, strict=True)]
                args, kwargs = pytree.tree_unflatten(items, tree)
                module(*args, **kwargs)
        return Program(module)

    def converted(self, observed: Program) -> Program:
        """This uses the module up. The weights are still in float."""
        return Program(self.toolchain.convert_pt2e(observed.module))

    def exported(
        self, converted: Program, state: Mapping[str, torch.Tensor], example: Call, shapes: Any
    ) -> ExportedProgram:
        """``state`` has the first values of the buffers that the model changes."""
        if self.toolchain.folds_weights:
            module = converted.module
            internals.fold_quantized_weights(module, _computed_from(state, module))
        _set_copies(converted, state)  # Last, because folding runs in-place operators.
        return torch.export.export(converted.module, *example, dynamic_shapes=shapes)


def tensors_of(program: Program) -> dict[str, torch.Tensor]:
    stored = {str(program.state_name(n)): program.stored(n) for n in forks.weight_nodes(program)}
    return {name: item for name, item in stored.items() if isinstance(item, torch.Tensor)}


def with_tensors(program: Program, tensors: Mapping[str, torch.Tensor]) -> Program:
    """A fork that holds copies of these, in place of those with their names."""
    _set_copies(twin := forks.fork(program), tensors)
    return twin


def with_own_observers(observed: Program) -> Program:
    """Only a deep copy keeps the observers that several nodes share as one."""
    weights = {id(tensor): tensor for tensor in tensors_of(observed).values()}
    return Program(copy.deepcopy(observed.module, weights))


def _set_copies(program: Program, tensors: Mapping[str, torch.Tensor]) -> None:
    for node in forks.weight_nodes(program):
        if (tensor := tensors.get(str(node.target))) is not None:
            forks.store(program, node, internals.copy_on_write(tensor))


def _computed_from(state: Collection[str], module: GraphModule) -> set[Node]:
    """torchao takes every buffer for a constant, and would freeze these at their present values."""
    found = {node for node in module.graph.find_nodes(op="get_attr") if node.target in state}
    for node in module.graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
