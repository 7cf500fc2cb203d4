"""One handle for a captured ``GraphModule`` and an ``ExportedProgram``, in either dialect."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec, OutputKind
from torch.fx import Graph, GraphModule, Node, map_arg

from et_passkit.contracts.spec import Scope
from et_passkit.engine import aliasing, internals
from et_passkit.engine.branches import graph_modules
from et_passkit.engine.ops import find, is_random, op_name, value

_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)
# In nodes. It bounds the cost of asking about a node, and is several times what a mask or a
# reparametrised weight takes. A longer expression only counts as not constant.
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

    @property
    def source(self) -> Any:
        """The same kind of object that the program was made from."""
        return self.exported or self.module

    @property
    def graph(self) -> Graph:
        """The root graph."""
        return self.module.graph

    @functools.cached_property
    def is_edge(self) -> bool:
        """Whether it is in the edge dialect."""
        # The program of a delegate has edge operators under an ATen verifier.
        if self.scope == "delegate" or (self.exported and self.exported.dialect == "EDGE"):
            return True
        targets = (t for module in self.modules() for t in internals.called_targets(module.graph))
        return any(map(internals.is_edge_op, targets))

    @property
    def is_quantized(self) -> bool:
        """Whether it has a dequantize."""
        return bool(self.find({"dequantize", "torchao.dequantize_affine"}))

    def modules(self) -> list[GraphModule]:
        """The root module, then the bodies of its branches and loops."""
        return graph_modules(self.module)

    def in_branch(self, node: Node) -> bool:
        """Whether a node is in the body of a branch or loop, which cannot own weights."""
        return node.graph is not self.graph

    def nodes(self) -> Iterator[Node]:
        """Those of the root graph, and of its branches and loops."""
        return (node for module in self.modules() for node in module.graph.nodes)

    def find(self, names: Collection[str]) -> list[Node]:
        """The nodes with these `op_name`s, in every graph."""
        return [node for module in self.modules() for node in find(module.graph, names)]

    def state_name(self, node: Node) -> str | None:
        """The name under which the weight, buffer or constant that a node reads is stored."""
        if self.in_branch(node):
            return None
        if node.op == "get_attr":
            return str(node.target)
        spec = self.input_spec(node)
        return spec.target if spec else None

    def input_spec(self, node: Node) -> InputSpec | None:
        """The signature's entry for a placeholder of an exported program's root graph."""
        if self.exported is None or node.op != "placeholder" or self.in_branch(node):
            return None
        if node.name not in self._input_specs:  # An editor has added this weight.
            specs = self.exported.graph_signature.input_specs
            return next((spec for spec in specs if spec.arg.name == node.name), None)
        return self._input_specs[node.name]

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
        """The placeholders that are not weights."""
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
                try:
                    known[part] = part.target(*args, **kwargs)  # type: ignore[operator]
                except NotImplementedError:  # A backend's dialect has only shape functions.
                    return None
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
                if name is None or name in self.mutated or name in self._trained_on_device:
                    return None
            elif not is_pure(part) or self.is_written(part):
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
        """What the root graph returns, flat."""
        return internals.pytree.tree_leaves(self.graph.output_node().args[0])

    def user_outputs(self) -> list[Any]:
        """Those that the caller gets, without the new values of state."""
        pairs = zip(self.outputs(), self.write_backs(), strict=True)
        return [node for node, target in pairs if target is None]

    @functools.cached_property
    def _trained_on_device(self) -> frozenset[str | None]:
        """The weights whose gradients the program returns, so that an optimizer changes them."""
        specs = self.exported.graph_signature.output_specs if self.exported else ()
        return frozenset(s.target for s in specs if s.kind == OutputKind.GRADIENT_TO_PARAMETER)

    @functools.cached_property
    def _input_specs(self) -> dict[str, InputSpec]:
        assert self.exported is not None
        placeholders = self.graph.find_nodes(op="placeholder")
        specs = self.exported.graph_signature.input_specs
        return {node.name: spec for node, spec in zip(placeholders, specs, strict=True)}


def is_real(stored: object) -> bool:
    """Whether something is a tensor that has values."""
    fake = isinstance(stored, internals.FakeTensor)
    return isinstance(stored, torch.Tensor) and not fake and not stored.is_meta


def is_pure(node: Node) -> bool:
    if op_name(node) == "getitem":
        return True
    has_values = not op_name(node).startswith(("empty", "_empty", "new_empty"))
    known = internals.aten_op(node.target) is not None and value(node) is not None
    return known and has_values and not is_random(node) and not aliasing.written(node)
