"""Cut some nodes out of a program, as a program of their own."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, Node

from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import is_tensor, value
from et_passkit.engine.program import Program


class Part(NamedTuple):
    """A program, and the nodes of the whole that its inputs and its outputs stand for."""

    program: ExportedProgram
    inputs: list[Node]
    outputs: list[Node]


def extract_subgraph(
    program: Program,
    chosen: Collection[Node],
    values: Mapping[Node, Any] | None = None,
    outputs: Collection[Node] | None = None,
) -> Part:
    """The chosen tensor nodes. ``values`` gives the examples, on which they act as in the whole.

    Other tensors that they read become inputs. By default, what the rest read becomes outputs.
    """
    exported = program.exported
    assert exported is not None
    specs = zip(
        program.outputs(), exported.graph_signature.output_specs, program.write_backs(), strict=True
    )
    write_backs = [(node, spec) for node, spec, target in specs if target and node in chosen]
    targets = {spec.target for _, spec in write_backs}
    placeholders = program.graph.find_nodes(op="placeholder")
    needed = {*chosen, *(n for n in placeholders if (program.state_name(n) or n.name) in targets)}
    for node in reversed(program.graph.nodes):
        if node in needed and (node in chosen or not is_tensor(node)):
            needed.update(node.all_input_nodes)

    weights = [node for node in placeholders if node in needed and program.state_name(node)]
    cut = [
        n for n in sorted(needed) if is_tensor(n) and n not in chosen and not program.state_name(n)
    ]
    graph, twins = Graph(), {}
    for node in (*weights, *cut):
        twins[node] = graph.placeholder(node.name)
        twins[node].target, twins[node].meta["val"] = twins[node].name, value(node)
    for node in sorted(needed - twins.keys()):
        twins[node] = graph.node_copy(node, twins.__getitem__)

    written = [node for node, _ in write_backs]
    returned = [
        node
        for node in sorted(chosen)
        if program.outputs().count(node) > written.count(node)
        or any(user not in needed and user.op != "output" for user in node.users)
    ]
    returned = returned if outputs is None else sorted(outputs)
    graph.output(tuple(twins[node] for node in (*written, *returned)))

    def named(node: Node) -> TensorArgument:
        return TensorArgument(twins[node].name)

    input_specs = dict(zip(placeholders, exported.graph_signature.input_specs, strict=True))
    signature = ExportGraphSignature(
        [replace(input_specs[node], arg=named(node)) for node in weights]
        + [InputSpec(InputKind.USER_INPUT, named(node), None) for node in cut],
        [replace(spec, arg=named(node)) for node, spec in write_backs]
        + [OutputSpec(OutputKind.USER_OUTPUT, named(node), None) for node in returned],
    )
    inputs = [values[node] if values else value(node) for node in cut]
    in_tree, out_tree = map(pytree.tree_structure, ((tuple(inputs), {}), tuple(returned)))
    kept = set(map(program.state_name, weights))
    part = ExportedProgram(
        root=program.module,
        graph=graph,
        graph_signature=signature,
        state_dict={name: tensor for name, tensor in exported.state_dict.items() if name in kept},
        range_constraints=exported.range_constraints,
        module_call_graph=[ModuleCallEntry("", ModuleCallSignature([], [], in_tree, out_tree))],
        example_inputs=(tuple(inputs), {}),
        constants={name: tensor for name, tensor in exported.constants.items() if name in kept},
        verifiers=exported.verifiers,
    )
    return Part(part, cut, returned)
