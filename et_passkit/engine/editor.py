"""Build replacements. Dialects, fake tensors, signatures and provenance are handled here."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine import aliasing, internals, values
from et_passkit.engine.internals import FakeTensorMode, OpOverload
from et_passkit.engine.ops import arguments, by_schema, op_name, shape, users, value
from et_passkit.engine.program import Program
from et_passkit.engine.quantization import Grid
from et_passkit.engine.sizes import dim_order, expression, is_static, same_size

aten = torch.ops.aten
_PROVENANCE = ("stack_trace", "nn_module_stack", "from_node", "debug_handle", "custom", "seq_nr")
# Quantizers and partitioners find operators by these, so only the same operator may inherit them.
_OPERATOR_ORIGIN = ("source_fn_stack", "torch_fn", "original_aten")


class Editor:
    """Adds nodes just before one node, and credits them to that node's source line."""

    def __init__(self, program: Program, anchor: Node, mode: FakeTensorMode) -> None:
        self.program = program
        self._anchor = anchor
        self._mode = mode

    def before(self, node: Node) -> Editor:
        """An editor for another place in the program."""
        return Editor(self.program, node, self._mode)

    def call(self, op: OpOverload, *args: Any, **kwargs: Any) -> Node:
        """Call an ATen operator; in an edge graph its edge form is called."""
        return self._add(self._in_dialect(op), args, kwargs, self._anchor)

    def call_like(self, node: Node, **changes: Any) -> Node:
        """Call a node's operator again, with some `arguments` changed."""
        assert changes.keys() <= arguments(node).keys()
        return self._add(node.target, *by_schema(node, arguments(node) | changes), node)

    def item(self, node: Node, index: int) -> Node:
        """One result of an operator that has several."""
        return self._add(operator.getitem, (node, index), {}, node)

    def size(self, node: Node, dim: int) -> int | Node:
        """One size of a tensor, fit to be an argument."""
        size = shape(node)[dim]
        if is_static(size):
            return int(expression(size))
        return self._add(aten.sym_size.int, (node, dim % len(shape(node))), {}, self._anchor)

    def reshape(self, node: Node, sizes: Sequence[int | Node]) -> Node:
        """For a dynamic size give -1 or the result of `size`."""
        return self.call(aten.reshape.default, node, list(sizes))

    def permute(self, node: Node, dims: Sequence[int]) -> Node:
        return self.call(aten.permute.default, node, list(dims))

    def strided_like(self, node: Node, other: Node) -> Node:
        """The node, copied if its axes lie in memory in another order than those of ``other``.

        A later ``view`` that works on ``other`` may fail on other strides.
        """
        # One channel is the same bytes in both formats, yet convolutions go by its stride.
        if len(shape(node)) == 4 and same_size(shape(node)[1], 1):
            has, wanted = (internals.suggest_memory_format(value(n)) for n in (node, other))
            if has != wanted:
                node = self.call(aten.clone.default, node, memory_format=wanted)
        ours, order = dim_order(value(node)), dim_order(value(other))
        long = {k for k in order if not any(same_size(shape(n)[k], 1) for n in (node, other))}
        if [axis for axis in ours if axis in long] == [axis for axis in order if axis in long]:
            return node
        if list(order) == sorted(order):
            return self.call(aten.contiguous.default, node)
        dense = self.call(aten.contiguous.default, self.permute(node, order))
        return self.permute(dense, [order.index(axis) for axis in range(len(order))])

    def constant(self, tensor: torch.Tensor, name: str = "constant") -> Node:
        """Add a weight, named after the anchor and ``name``. Branches cannot own weights."""
        assert self._anchor.graph is self.program.graph, "a branch cannot own a weight"
        hint = re.sub(r"\W", "_", f"{self._anchor.name}_{name}")
        node = self.program._store(tensor.contiguous(), hint)
        node.meta["val"] = values.fake_like(self.program.stored(node), self._mode)
        return node

    def requantize(self, node: Node, grid: Grid | None) -> Node:
        """Quantize and dequantize a value, which keeps its producer in a quantized delegate.

        With no grid the node is returned as it is, so one replacement serves float graphs too.
        """
        if grid is None:
            return node
        ops = torch.ops.quantized_decomposed
        codes = self.call(ops.quantize_per_tensor.default, node, *grid.arguments)
        dtype = value(node).dtype
        cast = {} if dtype == torch.float32 else {"out_dtype": dtype}
        return self.call(ops.dequantize_per_tensor.default, codes, *grid.arguments, **cast)

    def annotate(self, node: Node, key: str, annotation: Any) -> None:
        node.meta[key] = annotation

    def replace(self, old: Node, new: Node) -> None:
        """Send the users of ``old`` to ``new``, and erase whatever that leaves unused."""
        for user in users(old):
            if user is not new:
                user.replace_input_with(old, new)
        self.erase(old)

    def erase(self, node: Node) -> None:
        """Erase a node if nothing uses it, then its operands likewise unless they have effects."""
        pending = [node]
        while pending:
            dead = pending.pop()
            if internals.is_erased(dead) or users(dead):
                continue
            if self.program.state_name(dead) is not None:
                self.program._orphan(dead)
            elif dead is node or _is_removable(dead):
                pending += dead.all_input_nodes
                for erased in (*dead.users, dead):
                    dead.graph.erase_node(erased)

    def _in_dialect(self, op: OpOverload) -> Any:
        if not self.program.is_edge:
            return op
        if op is aten.reshape.default:
            op = aten.view.default
        if op.is_view:
            packet = getattr(aten, f"{op.overloadpacket.__name__}_copy")
            op = getattr(packet, internals.overload_name(op))
        return internals.edge_op(op)

    def _add(self, target: Any, args: tuple[Any, ...], kwargs: Any, origin: Node) -> Node:
        assert not internals.is_erased(self._anchor), "build first, then replace the anchor"
        graph = self._anchor.graph
        with graph.inserting_before(self._anchor):
            node = graph.call_function(target, args, kwargs)
        if origin.op == "output":  # It has no source line; what is being returned has.
            origin = next(iter(node.all_input_nodes), origin)
        keys = _PROVENANCE + (_OPERATOR_ORIGIN if op_name(node) == op_name(origin) else ())
        node.meta = {key: origin.meta[key] for key in keys if key in origin.meta}
        node.meta["val"] = values.infer(node, self._mode)
        return node


def _is_removable(node: Node) -> bool:
    return node.op == "call_function" and not aliasing.written(node) and not node.is_impure()
