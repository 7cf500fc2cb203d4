"""One handle for a captured ``GraphModule`` and an ``ExportedProgram``, in either dialect."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument
from torch.fx import Graph, GraphModule, Node, map_arg

from et_passkit.engine import aliasing, internals
from et_passkit.engine.ops import find, is_random, op_name, value
from et_passkit.spec import Scope

_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)
_LONGEST_CONSTANT_EXPRESSION = 48


class Program:
    """What a pass reads. It makes its changes through an `Editor`.

    Attributes:
        module: The root graph module.
        exported: The exported program around it, or None for a captured module.
        scope: "delegate" when the graph belongs to one backend, else "program".
    """

    def __init__(self, source: GraphModule | ExportedProgram, scope: Scope = "program") -> None:
        self.exported = source if isinstance(source, ExportedProgram) else None
        self.module: GraphModule = source.graph_module if self.exported else source  # type: ignore[assignment]
        self.scope = scope
        self._written_graphs: dict[Graph, bool] = {}
        self._orphans: set[Node] = set()

    @property
    def source(self) -> Any:
        """The same kind of object that the program was made from."""
        return self.exported or self.module

    @property
    def graph(self) -> Graph:
        return self.module.graph

    @functools.cached_property
    def is_edge(self) -> bool:
        # The program of a delegate has edge operators under an ATen verifier.
        if self.scope == "delegate" or (self.exported and self.exported.dialect == "EDGE"):
            return True
        targets = (t for module in self.modules() for t in internals.called_targets(module.graph))
        return any(map(internals.is_edge_op, targets))

    @property
    def is_quantized(self) -> bool:
        return bool(self.find({"dequantize", "torchao.dequantize_affine"}))

    def modules(self) -> list[GraphModule]:
        """The root module, then the bodies of its branches and loops."""
        found = [self.module]
        for module in found:
            found += (child for child in module.children() if isinstance(child, GraphModule))
        return found

    def nodes(self) -> Iterator[Node]:
        return (node for module in self.modules() for node in module.graph.nodes)

    def find(self, names: Collection[str]) -> list[Node]:
        """The nodes with these `op_name`s, in every graph."""
        return [node for module in self.modules() for node in find(module.graph, names)]

    def state_name(self, node: Node) -> str | None:
        """The name under which the weight, buffer or constant that a node reads is stored."""
        if node.graph is not self.graph:
            return None
        if node.op == "get_attr":
            return str(node.target)
        spec = self._input_specs.get(node.name) if node.op == "placeholder" else None
        return spec.target if spec else None

    def stored(self, node: Node) -> Any:
        """What a `state_name` holds: usually a tensor, which may be fake."""
        name = self.state_name(node)
        assert name is not None
        if node.op == "get_attr":
            return attrgetter(name)(self.module)
        assert self.exported is not None
        state = self.exported.state_dict
        return state[name] if name in state else self.exported.constants[name]

    def user_inputs(self) -> list[Node]:
        placeholders = self.graph.find_nodes(op="placeholder")
        return [node for node in placeholders if self.state_name(node) is None]

    def is_constant(self, node: Node) -> bool:
        """Whether a node is a weight that never changes, or is computed from such alone."""
        return self._constant_expression(node) is not None

    def constant(self, node: Node) -> torch.Tensor | None:
        """The value of a constant node, or None. Writing to it changes nothing."""
        expression = self._constant_expression(node)
        if expression is None:
            return None
        known: dict[Node, Any] = {}
        for part in expression:
            if part.op == "call_function":
                args, kwargs = map_arg((part.args, part.kwargs), known.__getitem__)
                known[part] = part.target(*args, **kwargs)  # type: ignore[operator]
            elif is_real(stored := self.stored(part)):
                known[part] = internals.copy_on_write(stored.detach())
            else:
                return None
        return known[node] if isinstance(known[node], torch.Tensor) else None

    def _constant_expression(self, node: Node) -> list[Node] | None:
        seen, pending = {node}, [node]
        while pending:
            part = pending.pop()
            if part.op != "call_function":
                name = self.state_name(part)
                if name is None or name in self.mutated:
                    return None
            elif not _is_pure(part) or self.is_written(part):
                return None
            pending += reversed([source for source in part.all_input_nodes if source not in seen])
            seen.update(part.all_input_nodes)
            if len(seen) > _LONGEST_CONSTANT_EXPRESSION:
                return None
        return sorted(seen)

    def is_written(self, node: Node, after: Node | None = None) -> bool:
        """Whether an in-place operator may change a node's memory, later than ``after``.

        ``after`` is the node itself by default. A rewrite that moves a read must ask this.
        """
        if node.graph not in self._written_graphs:
            self._written_graphs[node.graph] = bool(aliasing.writers(node.graph))
        if not self._written_graphs[node.graph]:
            return False
        bases = aliasing.bases(node)
        for base in [base for base in bases if base.op == "get_attr"]:
            bases += node.graph.find_nodes(op="get_attr", target=base.target)
        return any(write > (after or node) for write in aliasing.writes_to(aliasing.views(*bases)))

    @functools.cached_property
    def mutated(self) -> frozenset[str]:
        """The state names and user input names that a call changes."""
        targets = [t for writer in aliasing.writers(self.graph) for t in aliasing.written(writer)]
        held = (base for base in aliasing.bases(*targets) if base.op != "call_function")
        names = {self.state_name(base) or base.name for base in held}
        return frozenset(names | set(filter(None, self.write_backs())))

    def write_backs(self) -> list[str | None]:
        """For each output, the state or input that it is the new value of, if any."""
        if self.exported is None:
            return [None] * len(self.outputs())
        specs = self.exported.graph_signature.output_specs
        return [spec.target if spec.kind in _MUTATIONS else None for spec in specs]

    def outputs(self) -> list[Any]:
        return internals.pytree.tree_leaves(self.graph.output_node().args[0])

    @functools.cached_property
    def _input_specs(self) -> dict[str, InputSpec]:
        if self.exported is None:
            return {}
        placeholders = self.graph.find_nodes(op="placeholder")
        specs = self.exported.graph_signature.input_specs
        return {node.name: spec for node, spec in zip(placeholders, specs, strict=True)}

    # The rest is for the engine, on a program that it has forked.

    def _fork(self) -> Program:
        """A private copy that shares the weights."""
        if self.exported:
            return Program(internals.copy_exported(self.exported), self.scope)
        return Program(internals.copy_module(self.module), self.scope)

    def _store(self, tensor: torch.Tensor, hint: str) -> Node:
        """Add a weight, and the node that reads it."""
        parameter = torch.nn.Parameter(tensor.detach(), requires_grad=False)
        first = next(iter(self.graph.nodes))
        if self.exported is None:
            name = _unused(hint, lambda name: hasattr(self.module, name))
            self.module.register_parameter(name, parameter)
            with self.graph.inserting_after(max(self.user_inputs(), default=first)):
                return self.graph.get_attr(name)
        state, constants, specs = (
            self.exported.state_dict,
            self.exported.constants,
            self._input_specs,
        )
        name = _unused(hint, lambda name: name in state or name in constants)
        while first.name in specs and specs[first.name].kind == InputKind.TOKEN:
            first = first.next
        with self.graph.inserting_before(first):
            node = self.graph.placeholder(f"p_{name}")
        node.target = node.name
        state[name] = parameter
        specs[node.name] = InputSpec(InputKind.PARAMETER, TensorArgument(node.name), name)
        return node

    def _orphan(self, node: Node) -> None:
        """Note a weight that an edit left without readers."""
        self._orphans.add(node)

    def _settle(self) -> None:
        """Drop orphaned weights, and bring the signature in line with the graph."""
        dropped = set()
        for node in self._orphans:
            name = self.state_name(node)
            if not node.users and name not in self.mutated:
                dropped.add(name)
                self.graph.erase_node(node)
        self._orphans.clear()
        readers = (n for op in ("placeholder", "get_attr") for n in self.graph.find_nodes(op=op))
        for name in dropped and dropped - set(map(self.state_name, readers)):
            assert name is not None
            self._forget(name)
        if self.exported:
            self._update_signature(self.exported)

    def _forget(self, name: str) -> None:
        if self.exported and (name in self.exported.state_dict or name in self.exported.constants):
            self.exported.state_dict.pop(name, None)
            self.exported.constants.pop(name, None)
        else:
            owner, _, attribute = name.rpartition(".")
            delattr(self.module.get_submodule(owner), attribute)

    def _update_signature(self, exported: ExportedProgram) -> None:
        signature, specs = exported.graph_signature, self._input_specs
        signature.input_specs = [specs[n.name] for n in self.graph.find_nodes(op="placeholder")]
        for spec, output in zip(signature.output_specs, self.outputs(), strict=True):
            if isinstance(output, Node):
                spec.arg = replace(spec.arg, name=output.name)
        # A preserved submodule signature names nodes; one that lost a node no longer holds.
        preserved = [entry for entry in exported.module_call_graph[1:] if entry.signature]
        names = {node.name for node in self.graph.nodes} | {""} if preserved else set()
        for entry in preserved:
            assert entry.signature is not None
            if any(a.name not in names for a in entry.signature.inputs + entry.signature.outputs):
                entry.signature = None

    def _generate_code(self) -> None:
        for module in self.modules():
            module.recompile()


def is_real(stored: object) -> bool:
    """Whether something is a tensor that has values."""
    fake = isinstance(stored, internals.FakeTensor)
    return isinstance(stored, torch.Tensor) and not fake and not stored.is_meta


def _is_pure(node: Node) -> bool:
    if op_name(node) == "getitem":
        return True
    has_values = not op_name(node).startswith(("empty", "_empty", "new_empty"))
    known = internals.aten_op(node.target) is not None and value(node) is not None
    return known and has_values and not is_random(node) and not aliasing.written(node)


def _unused(hint: str, taken: Any) -> str:
    name, count = hint, 0
    while taken(name):
        count += 1
        name = f"{hint}_{count}"
    return name
