"""The steps of PT2E quantization. They leave the caller's model, state and data as they were."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg

from et_passkit.data.calls import Call, copied
from et_passkit.engine import forks, internals
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.quantization.scheme import Scheme
from et_passkit.toolchain.base import Toolchain

OBSERVED_AS = "et_passkit.observed_as"
"""The key of an input's ``meta`` with a function, whose result the observers see in its place."""
ALSO_OBSERVED_AS = "et_passkit.also_observed_as"
"""Likewise, for a second run over the data."""


@dataclass(frozen=True)
class Pt2e:
    """A quantizer, with its vendor's way to prepare and convert. ``scheme`` is what made it."""

    toolchain: Toolchain
    quantizer: Any
    scheme: Scheme | None = None

    def observed(self, floats: Program, calls: Sequence[Call]) -> Program:
        """A calibrated module with tensors of its own, and its state as at the start."""
        # Calibration changes state, and Qualcomm's quantizer clips infinite constants in place.
        own = with_tensors(floats, tensors_of(floats))
        forks.generate_code(own)
        shown, varied = (
            [node.meta.pop(key, _unchanged) for node in own.user_inputs()]
            for key in (OBSERVED_AS, ALSO_OBSERVED_AS)
        )
        runs = dict.fromkeys([(_unchanged,) * len(varied), tuple(varied)])
        scheme = self.scheme and self.scheme.for_graph(own)
        quantizer = scheme.quantizer(self.toolchain) if scheme and scheme.given else self.quantizer
        module = self.toolchain.prepare_pt2e(own.module, quantizer)
        with torch.no_grad():
            for changes, call in ((changes, call) for changes in runs for call in calls):
                leaves, tree = pytree.tree_flatten(copied(call))
                steps = zip(shown, changes, leaves, strict=True)
                args, kwargs = pytree.tree_unflatten([f(g(item)) for f, g, item in steps], tree)
                module(*args, **kwargs)
        first = {name: item for name, item in tensors_of(floats).items() if name in floats.mutated}
        _set_copies(observed := Program(module), first)
        return observed

    def converted(self, observed: Program) -> Program:
        """This uses the module up. The weights are still in float."""
        return Program(self.toolchain.convert_pt2e(observed.module))

    def exported(
        self, converted: Program, state: Mapping[str, torch.Tensor], example: Call, shapes: Any
    ) -> ExportedProgram:
        """``state`` has the first values of the buffers that the model changes."""
        if self.toolchain.folds_weights:
            module = converted.module
            _fold_groups(converted)
            internals.fold_quantized_weights(module, _computed_from(state, module))
        _set_copies(converted, state)  # Last, because folding runs in-place operators.
        return torch.export.export(converted.module, *example, dynamic_shapes=shapes)


def sets_ranges(observed: Program) -> bool:
    """Whether a scale comes from data: it is not a weight's, fixed, or found on each call."""
    from torchao.quantization import pt2e

    blind = pt2e.PlaceholderObserver, pt2e.FixedQParamsObserver, pt2e.NoopObserver
    for module in observed.modules():
        varying = set(module.graph.find_nodes(op="placeholder"))
        for node in module.graph.nodes:
            if node.target in observed.mutated or not varying.isdisjoint(node.all_input_nodes):
                varying.add(node)
                observer = module.get_submodule(node.target) if node.op == "call_module" else None
                is_blind = isinstance(observer, blind) or getattr(observer, "is_dynamic", False)
                if hasattr(observer, "calculate_qparams") and not is_blind:
                    return True
    return False


def tensors_of(program: Program) -> dict[str, torch.Tensor]:
    stored = {str(program.state_name(n)): program.stored(n) for n in forks.weight_nodes(program)}
    return {name: item for name, item in stored.items() if isinstance(item, torch.Tensor)}


def with_tensors(program: Program, tensors: Mapping[str, torch.Tensor]) -> Program:
    """A fork that holds copies of these, in place of those with their names."""
    _set_copies(twin := forks.fork(program), tensors)
    return twin


def with_own_observers(observed: Program) -> Program:
    """Only a deep copy keeps the observers that several nodes share as one."""
    held = (item for module in observed.module.children() for item in vars(module).values())
    # Qualcomm's observer of a `cat` holds nodes, whose fake tensors cannot be copied.
    nodes = (item for item in pytree.tree_leaves(list(held)) if isinstance(item, Node))
    kept = {id(item): item for item in (*tensors_of(observed).values(), *nodes)}
    return Program(copy.deepcopy(observed.module, kept))


def _set_copies(program: Program, tensors: Mapping[str, torch.Tensor]) -> None:
    for node in forks.weight_nodes(program):
        if (tensor := tensors.get(str(node.target))) is not None:
            forks.store(program, node, internals.copy_on_write(tensor))


def _fold_groups(program: Program) -> None:
    """torchao does not know the operator for weights in groups."""
    in_groups = torch.ops.quantized_decomposed.quantize_per_channel_group.default
    for node in program.graph.find_nodes(op="call_function", target=in_groups):
        if all(map(program.is_constant, node.all_input_nodes)):
            codes = in_groups(*map_arg(node.args, program.constant))
            program.module.register_buffer(name := f"{node.name}_codes", codes)
            with program.graph.inserting_before(node):
                node.replace_all_uses_with(program.graph.get_attr(name))
            program.graph.erase_node(node)


def _computed_from(state: Collection[str], module: GraphModule) -> set[Node]:
    """torchao takes every buffer for a constant, and would freeze these at their present values."""
    found = {node for node in module.graph.find_nodes(op="get_attr") if node.target in state}
    for node in module.graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _unchanged(item: Any) -> Any:
    return item
