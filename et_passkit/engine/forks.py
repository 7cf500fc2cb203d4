"""A fork is a private copy of a program that shares its weights. Only a fork may be edited."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from et_passkit.engine import gradients, internals
from et_passkit.engine.annotations import rebind_quantization
from et_passkit.engine.program import Program


def fork(program: Program) -> Program:
    copy = internals.copy_exported if program.exported else internals.copy_module
    twin = Program(copy(program.source), program.scope)
    if not twin.is_edge:
        rebind_quantization(twin.graph)
    return twin


def generate_code(program: Program) -> None:
    """Make a fork's modules runnable. This is slow, so it waits for the last pass."""
    for module in program.modules():
        module.recompile()


def runnable_copy(source: Any) -> Any:
    """Of an exported program or a module, for code that will change it."""
    generate_code(twin := fork(Program(source)))
    return twin.source


def add_weight(
    program: Program, tensor: torch.Tensor, hint: str, sources: Sequence[Node | None] | None = None
) -> Node:
    """Store a parameter under a name like ``hint``, and add the node that reads it."""
    node = _add_parameter(program, tensor, hint)
    trained = None if sources is None else gradients.trained_weights(sources, program)
    names = None if trained is None else tuple(sorted(str(program.state_name(n)) for n in trained))
    node.meta[gradients.SOURCES] = names
    # At once, because a later match of the same pass may rework this weight again.
    program.stored(node).requires_grad_(bool(names) and tensor.is_floating_point())
    return node


def store(program: Program, node: Node, tensor: torch.Tensor) -> None:
    """In place of the tensor that a node reads, which forks may share."""
    if isinstance(old := program.stored(node), torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, old.requires_grad)
    name = str(program.state_name(node))
    if exported := program.exported:
        (exported.state_dict if name in exported.state_dict else exported.constants)[name] = tensor
    else:
        owner, _, attribute = name.rpartition(".")
        setattr(program.module.get_submodule(owner), attribute, tensor)


def _add_parameter(program: Program, tensor: torch.Tensor, hint: str) -> Node:
    parameter = torch.nn.Parameter(tensor.detach(), requires_grad=False)
    graph, exported = program.graph, program.exported
    names = itertools.chain([hint], (f"{hint}_{count}" for count in itertools.count(1)))
    if exported is None:
        name = next(name for name in names if not hasattr(program.module, name))
        program.module.register_parameter(name, parameter)
        with graph.inserting_after(max(program.user_inputs(), default=next(iter(graph.nodes)))):
            return graph.get_attr(name)

    name = next(n for n in names if n not in exported.state_dict and n not in exported.constants)
    specs = exported.graph_signature.input_specs
    tokens = len(list(itertools.takewhile(lambda spec: spec.kind == InputKind.TOKEN, specs)))
    with graph.inserting_before(next(itertools.islice(graph.nodes, tokens, None))):
        node = graph.placeholder(f"p_{name}")
    node.target = node.name
    exported.state_dict[name] = parameter
    specs.insert(tokens, InputSpec(InputKind.PARAMETER, TensorArgument(node.name), name))
    return node


def finish(program: Program, original: Program) -> None:
    """Settle the new weights, drop those left unread, and bring the signature in line."""
    old = weight_nodes(original)
    known, never_read = {node.name for node in old}, {node.name for node in old if not node.users}
    weights = [node for node in weight_nodes(program) if node.name not in never_read]
    lost = (node for node in weights if node.name in known and not node.users)
    added = [node for node in weights if gradients.SOURCES in node.meta]
    gradients.settle_new_weights(added, program, bool(gradients.trained_weights(lost, program)))
    unread = {
        node: name
        for node in weights
        if not node.users and (name := program.state_name(node)) and name not in program.mutated
    }
    for node in unread:
        program.graph.erase_node(node)
    for name in set(unread.values()).difference(map(program.state_name, weight_nodes(program))):
        _forget(program, name)
    if program.exported:
        _update_signature(program, program.exported)


def weight_nodes(program: Program) -> list[Node]:
    """The nodes that read stored state."""
    kinds = ("placeholder", "get_attr")
    nodes = (node for kind in kinds for node in program.graph.find_nodes(op=kind))
    return [node for node in nodes if program.state_name(node) is not None]


def _forget(program: Program, name: str) -> None:
    exported = program.exported
    if exported and (name in exported.state_dict or name in exported.constants):
        exported.state_dict.pop(name, None)
        exported.constants.pop(name, None)
    else:
        owner, _, attribute = name.rpartition(".")
        delattr(program.module.get_submodule(owner), attribute)


def _update_signature(program: Program, exported: ExportedProgram) -> None:
    signature, placeholders = exported.graph_signature, program.graph.find_nodes(op="placeholder")
    signature.input_specs = [spec for node in placeholders if (spec := program.input_spec(node))]
    for spec, output in zip(signature.output_specs, program.outputs(), strict=True):
        if isinstance(output, Node):
            spec.arg = replace(spec.arg, name=output.name)
    # A preserved submodule signature names nodes; one that lost a node no longer holds.
    preserved = [entry for entry in exported.module_call_graph[1:] if entry.signature]
    names = {node.name for node in program.graph.nodes} | {""} if preserved else set()
    for entry in preserved:
        assert entry.signature is not None
        if any(a.name not in names for a in entry.signature.inputs + entry.signature.outputs):
            entry.signature = None
