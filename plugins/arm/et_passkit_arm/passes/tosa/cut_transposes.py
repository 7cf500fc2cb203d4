"""``arm.cut_transposes``"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import Node, map_arg

from et_passkit.engine import (
    Draft,
    Editor,
    GraphPass,
    Program,
    inverse_permutation,
    is_static,
    is_tensor,
    op_name,
    operand,
    shape,
)
from et_passkit_arm.passes.tosa import nodes
from et_passkit_arm.passes.tosa.orders import (
    Order,
    Orders,
    View,
    cheapest_orders,
    composed,
    in_memory,
)

_TRANSPOSE = "tosa.TRANSPOSE"
_IN_ANY_ORDER = frozenset(
    f"tosa.{name}"
    for name in "ABS ADD ARITHMETIC_RIGHT_SHIFT CAST CLAMP CONCAT EQUAL GREATER GREATER_EQUAL "
    "MAXIMUM MINIMUM MUL PAD REDUCE_MAX REDUCE_MIN REDUCE_SUM RESCALE REVERSE SELECT SLICE SUB "
    "TABLE".split()
)


class CutTransposes(GraphPass):
    """The backend pushes each transpose up or down alone, and stops where the graph forks or joins.

    This chooses for all operators between the convolutions at once, as the layout engine does.
    """

    def run(self, draft: Draft) -> None:
        if not _orders(draft.program):
            return
        draft.open()
        program, orders = draft.program, _orders(draft.program)
        rebuilder, stale = _Rebuilder(program, orders), []
        moved = {_origin(x)[0] for node in orders for x in (node, *_operands(node))}
        for node in [node for node in program.graph.nodes if op_name(node) != _TRANSPOSE]:
            reads = [x for x in _operands(node) if _origin(x)[0] in moved]
            if node in orders:
                rebuilder.reorder(node, draft.editor(node))
            else:
                for old in reads:
                    node.replace_input_with(
                        old, rebuilder.for_reader(old, node, draft.editor(node))
                    )
            stale += reads
        for node in reversed(stale):
            draft.editor(program.graph.output_node()).erase(node)


class _Rebuilder:
    def __init__(self, program: Program, orders: Orders) -> None:
        self._program, self._orders = program, orders
        self._copies: dict[Node, dict[Order, Node]] = {}  # The first is the one that is computed.

    def reorder(self, node: Node, edit: Editor) -> None:
        order, operands = self._orders[node], set(_operands(node))

        def reordered(old: Node) -> Node:
            if old in operands:
                return self._read(old, order, edit)
            if op_name(old) != "tosa.CONST_SHAPE":
                return old
            sizes: Any = old.args[0]
            each = len(sizes) // len(order)  # A pad has two for each axis.
            return nodes.shape_node(edit, [sizes[each * a + k] for a in order for k in range(each)])

        kwargs: dict[str, Any] = dict(node.kwargs)
        if "axis" in kwargs:
            kwargs["axis"] = order.index(kwargs["axis"] % len(order))
        target: Any = node.target
        new = edit.call(target, *map_arg(node.args, reordered), **kwargs)
        self._copies[node] = {order: nodes.annotated_like(edit, new, node)}

    def for_reader(self, old: Node, reader: Node, edit: Editor) -> Node:
        new = self._read(old, _identity(old), edit)
        is_taken = new.op == "placeholder" or new in reader.all_input_nodes
        if reader.op == "output" and new is not old and is_taken:  # Each output has its own buffer.
            return nodes.call(edit, "IDENTITY", new)
        return new

    def _read(self, old: Node, order: Order, edit: Editor) -> Node:
        tensor, axes = _origin(old)
        wanted = composed(axes, order)
        copies = self._copies.setdefault(tensor, {_identity(tensor): tensor})
        if wanted not in copies:
            alike = (o for o in copies if in_memory(tensor, o) == in_memory(tensor, wanted))
            held = next(iter(copies))
            if (constant := self._program.constant(tensor)) is not None:
                new = edit.constant(constant.permute(wanted).contiguous(), sources=())
            elif twin := next(alike, None):
                new = nodes.reshaped(edit, copies[twin], composed(shape(tensor), wanted))
            else:
                move = composed(inverse_permutation(held), wanted)
                new = nodes.call(edit, "TRANSPOSE", copies[held], list(move))
            copies[wanted] = new
        return copies[wanted]


def _orders(program: Program) -> Orders:
    graph = [node for node in program.graph.nodes if op_name(node) != _TRANSPOSE]
    sizes = (size for node in filter(is_tensor, graph) for size in shape(node))
    if not program.find({_TRANSPOSE}) or not is_static(*sizes):
        return {}
    computed = (node for node in graph if is_tensor(node) and program.state_name(node) is None)
    views = {node: [View(node, _identity(node))] for node in computed}
    for node in graph:
        for tensor, axes in map(_origin, _operands(node)):
            views.get(tensor, []).append(View(node, axes))
    return cheapest_orders(views, set(filter(_takes_any_order, graph)))


def _takes_any_order(node: Node) -> bool:
    name = op_name(node)
    if name not in _IN_ANY_ORDER or (name == "tosa.RESCALE" and len(nodes.scales_of(node)) > 1):
        return False
    return all(len(shape(x)) == len(shape(node)) for x in _operands(node))


def _operands(node: Node) -> Iterator[Node]:
    """Those whose axes are the node's own, if it has any such: a table's are not."""
    given = [operand(node)] if op_name(node) == "tosa.TABLE" else node.all_input_nodes
    return filter(is_tensor, given)


def _origin(node: Node) -> tuple[Node, Order]:
    """The tensor behind any transposes, and what they add up to."""
    if op_name(node) != _TRANSPOSE:
        return node, _identity(node)
    tensor, axes = _origin(operand(node))
    move: Any = node.args[1]
    return tensor, composed(axes, move)


def _identity(node: Node) -> Order:
    return tuple(range(len(shape(node))))
