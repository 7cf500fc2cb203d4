"""Build replacements. Dialects, fake tensors, signatures and provenance are handled here."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node, map_arg

from et_passkit.engine import aliasing, forks, internals, tracing, values
from et_passkit.engine.axes import inverse_permutation, normalize_axis
from et_passkit.engine.branches import is_chosen_result
from et_passkit.engine.internals import FakeTensorMode, OpOverload
from et_passkit.engine.ops import arguments, by_schema, op_name, shape, users, value, without_absent
from et_passkit.engine.program import Program
from et_passkit.engine.quantization import QuantParams
from et_passkit.engine.refusals import ProtectedNodeError
from et_passkit.engine.sizes import dim_order, expression, has_plain_strides, is_static, same_size

aten = torch.ops.aten
_PROVENANCE = ("stack_trace", "nn_module_stack", "from_node", "debug_handle", "custom", "seq_nr")
# Quantizers and partitioners find operators by these, so only the same operator may inherit them.
_OPERATOR_ORIGIN = ("source_fn_stack", "torch_fn", "original_aten")


@dataclass(frozen=True)
class Permissions:
    """What the plan allows one pass.

    Attributes:
        emits: The operators outside Core ATen that it may create.
        protected_key: Gives the annotation for which a node must be left alone, if it has one.
    """

    emits: Collection[OpOverload] = ()
    protected_key: Callable[[Node], str | None] = lambda node: None


class Editor:
    """Adds nodes just before one node, and credits them to that node's source line.

    New nodes get fake tensors, and that node's debug handle. Weights that nothing reads any more
    are dropped when the pass ends.
    """

    def __init__(
        self,
        program: Program,
        anchor: Node,
        mode: FakeTensorMode,
        permissions: Permissions | None = None,
    ) -> None:
        self.program = program
        self._anchor = anchor
        self._mode = mode
        self._permissions = permissions or Permissions()

    def before(self, node: Node) -> Editor:
        """An editor for another place in the program."""
        return Editor(self.program, node, self._mode, self._permissions)

    def emit(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Trace plain PyTorch into the graph, and give the node of its result, or a tuple of them.

        The function gets a tensor for each node in ``operands``, and other values as they are.
        Real tensors that it is given or closes over become weights. It must not change its operands
        in place, or branch on a dynamic size.

        In an ATen graph this records what ``torch.export`` would, so ``linear`` stays whole for the
        quantizer. In an edge graph it records functional Core ATen, as ``to_edge`` would, and keeps
        the operators in `PassSpec.emits` whole. It adds no q/dq: call `requantize` between
        operators.
        """
        operands = internals.pytree.tree_map_only(torch.Tensor, self.constant, operands)
        traced = tracing.trace(
            function, operands, self.program, self._mode, self._permissions.emits
        )
        twins = dict(traced.operands)
        for node in traced.module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), twins.__getitem__)
            if node.op == "get_attr":
                twins[node] = self.constant(getattr(traced.module, node.target))
            elif node.op == "call_function":
                twins[node] = self._add(*self._as_converted(node, args, kwargs), self._anchor)
        results = args[0]
        return tuple(results) if traced.has_several_results else results[0]

    def call(self, op: OpOverload, *args: Any, **kwargs: Any) -> Node:
        """Call an ATen operator; in an edge graph its edge form. Or call a backend's own."""
        return self._add(self._in_dialect(op), without_absent(op, args), kwargs, self._anchor)

    def call_like(self, node: Node, **changes: Any) -> Node:
        """Call a node's operator again, with some `arguments` changed."""
        assert changes.keys() <= arguments(node).keys()
        self._require_unprotected(node)
        return self._add(node.target, *by_schema(node, arguments(node) | changes), node)

    def item(self, node: Node, index: int) -> Node:
        """One result of an operator that has several."""
        return self._add(operator.getitem, (node, index), {}, node)

    def size(self, node: Node, dim: int) -> int | Node:
        """One size of a tensor, fit to be an argument."""
        size = shape(node)[dim]
        if is_static(size):
            return int(expression(size))
        return self._add(
            aten.sym_size.int, (node, normalize_axis(dim, len(shape(node)))), {}, self._anchor
        )

    def number(self, node: Node, least: int, most: int, span: Any = 1) -> Node:
        """The one integer that a tensor holds, fit to be an argument.

        It must lie in this range, and so must the last of ``span`` integers that count up from it.
        """
        found = self.call(aten.item.default, node)
        values.bind_number(found, least, most, self.program)
        internals.assume(value(found) + span <= most + 1)
        for compare, limit in ((operator.ge, least), (operator.le, most)):  # For later traces.
            holds = self._add(compare, (found, limit), {}, self._anchor)
            self.call(internals.ASSERT_SCALAR, holds, f"{node.name} is out of range")
        return found

    def difference(self, first: int | Node, second: int | Node) -> int | Node:
        """One size less another, fit to be an argument."""
        if isinstance(second, int) and (isinstance(first, int) or not second):
            return first - second if isinstance(first, int) else first
        return self._add(operator.sub, (first, second), {}, self._anchor)

    def reshape(self, node: Node, sizes: Sequence[int | Node]) -> Node:
        """For a dynamic size give -1 or the result of `size`."""
        return self.call(aten.reshape.default, node, list(sizes))

    def reshape_state(self, node: Node, sizes: Sequence[int]) -> Node:
        """Store a row-major buffer with other sizes. Its readers so far get a view of the old."""
        if (old := list(shape(node))) != list(sizes):
            readers = list(node.users)
            forks.store(self.program, node, self.program.stored(node).view(list(sizes)))
            node.meta["val"] = values.fake_like(self.program.stored(node), self._mode)
            node.meta.pop("tensor_meta", None)
            view = self.before(min(readers)).call(aten.view.default, node, old)
            for reader in readers:
                reader.replace_input_with(node, view)
        return node

    def permute(self, node: Node, dims: Sequence[int]) -> Node:
        """Reorder a tensor's axes."""
        return self.call(aten.permute.default, node, list(dims))

    def strided_like(self, node: Node, other: Node) -> Node:
        """The node, copied if its axes lie in memory in another order than those of ``other``.

        A later ``view`` that works on ``other`` may fail on other strides.
        """
        # One channel is the same bytes in both formats, yet convolutions go by its stride.
        if len(shape(node)) == 4 and same_size(shape(node)[1], 1):
            has, wanted = (internals.suggest_memory_format(value(n)) for n in (node, other))
            if has != wanted:
                node = self._copy(node, wanted)
        ours, order = dim_order(value(node)), dim_order(value(other))
        long = {k for k in order if not any(same_size(shape(n)[k], 1) for n in (node, other))}
        if [axis for axis in ours if axis in long] == [axis for axis in order if axis in long]:
            return node
        if self.program.is_edge:  # A permute copies there, and only these two formats exist.
            return self._copy(node, internals.suggest_memory_format(value(other)))
        if list(order) == sorted(order):
            return self.call(aten.contiguous.default, node)
        dense = self.call(aten.contiguous.default, self.permute(node, order))
        return self.permute(dense, inverse_permutation(order))

    def constant(
        self,
        tensor: torch.Tensor,
        name: str = "constant",
        sources: Sequence[Node | None] | None = None,
    ) -> Node:
        """Add a weight, named after the anchor and ``name``. Branches cannot own weights.

        It trains if one of the ``sources`` that it was computed from does. Where they are not
        stated, it trains if the pass leaves a trained weight unread.
        """
        assert not self.program.in_branch(self._anchor), "a branch cannot own a weight"
        hint = re.sub(r"\W", "_", f"{self._anchor.name}_{name}")
        rows = tensor.contiguous()
        if not has_plain_strides(rows):  # The runtime would take it for channels-last.
            rows = rows.clone(memory_format=torch.contiguous_format)
        node = forks.add_weight(self.program, rows, hint, sources)
        node.meta["val"] = values.fake_like(self.program.stored(node), self._mode)
        return node

    def requantize(self, node: Node, qparams: QuantParams | None) -> Node:
        """Quantize and dequantize a value, which keeps its producer in a quantized delegate.

        With None the node comes back as it is, so one replacement serves float graphs too.
        """
        if qparams is None:
            return node
        ops = torch.ops.quantized_decomposed
        codes = self.call(ops.quantize_per_tensor.default, node, *qparams.arguments)
        dtype = value(node).dtype
        cast = {} if dtype == torch.float32 else {"out_dtype": dtype}
        return self.call(ops.dequantize_per_tensor.default, codes, *qparams.arguments, **cast)

    def annotate(self, node: Node, key: str, annotation: Any) -> None:
        """Set a key of ``node.meta``."""
        node.meta[key] = annotation

    def replace(self, old: Node, new: Node) -> None:
        """Send the users of ``old`` to ``new``, and erase whatever that leaves unused."""
        for user in users(old):
            if user is not new:
                user.replace_input_with(old, new)
        self.erase(old)

    def substitute(self, old: Node, new: Node, region: Iterable[Node] = ()) -> None:
        """`replace`, made safe: ``new`` gets the strides of ``old``, and the region goes too.

        ``region`` holds the nodes that computed ``old``. `replace` alone would keep those that work
        in place or draw random numbers.
        """
        self.replace(old, self.strided_like(new, old))
        for node in sorted(region, reverse=True):
            self.erase(node)

    def erase(self, node: Node) -> None:
        """Erase a node if nothing uses it, then its operands likewise unless they have effects."""
        pending = [node]
        while pending:
            dead = pending.pop()
            if internals.is_erased(dead) or users(dead):
                continue
            # An unread weight stays until the pass ends, since a later edit may read it again.
            if self.program.state_name(dead) is None and (dead is node or _is_removable(dead)):
                self._require_unprotected(dead)
                pending += dead.all_input_nodes
                for erased in (*dead.users, dead):
                    dead.graph.erase_node(erased)

    def _require_unprotected(self, node: Node) -> None:
        if key := self._permissions.protected_key(node):
            raise ProtectedNodeError(node, key)

    def _copy(self, node: Node, memory_format: torch.memory_format) -> Node:
        return self.emit(lambda x: x.clone(memory_format=memory_format), node)

    def _as_converted(self, traced: Node, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """A traced call's target and arguments, as ``to_edge`` would leave them."""
        op = internals.aten_op(traced.target)
        if op is None or not self.program.is_edge or op is aten.sym_size.int:
            return traced.target, args, kwargs
        # The runtime takes no number where the schema has a tensor.
        types = (parameter.type for parameter in internals.schema(op).arguments)
        args = tuple(
            self._as_tensor(item, traced) if isinstance(kind, torch.TensorType) else item
            for item, kind in zip(args, types, strict=False)
        )
        target = self._in_dialect(op)
        if twin := internals.dim_order_op(target, self.program.exported):
            result = internals.call_on_fakes(op, map_arg(args, value), kwargs, self._mode)
            kwargs = {key: item for key, item in kwargs.items() if key != "memory_format"}
            return twin, args, kwargs | {"dim_order": list(dim_order(result))}
        return target, args, kwargs

    def _as_tensor(self, item: Any, user: Node) -> Node:
        if isinstance(item, Node) and isinstance(value(item), torch.Tensor):
            return item
        dtype = value(user).dtype
        if isinstance(item, Node) or self.program.in_branch(self._anchor):
            return self.call(aten.scalar_tensor.default, item, dtype=dtype)
        return self.constant(torch.tensor(item, dtype=dtype), "scalar", sources=())

    def _in_dialect(self, op: OpOverload) -> Any:
        if not self.program.is_edge or internals.is_edge_op(op):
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
        if op_name(node) == "view" and is_chosen_result(args[0]):
            node.update_arg(0, self.before(node).emit(torch.clone, args[0]))
        return node


def _is_removable(node: Node) -> bool:
    return node.op == "call_function" and not aliasing.written(node) and not node.is_impure()
