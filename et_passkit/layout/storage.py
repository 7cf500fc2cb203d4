"""An interpreter that holds every tensor in its annotated order, as a backend would.

It trusts the annotations and nothing else: a view reinterprets bytes, an elementwise operator pairs
stored positions, and a pinned operator assumes the order that it was promised.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg

from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.engine import (
    Program,
    arguments,
    inverse_permutation,
    is_tensor,
    op_name,
    operand,
    value,
)
from et_passkit.engine.branches import BranchInterpreter, bodies
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import STORAGE_TRANSPOSE, by_schema
from et_passkit.engine.sizes import dim_order
from et_passkit.layout.kinds import (
    AXIS_ARGUMENT,
    Kind,
    axes_of,
    data_operands,
    dropped_axes,
    kind_of,
)
from et_passkit.layout.orders import Order, logical
from et_passkit.layout.rules import LayoutRules


def run_stored(
    program: ExportedProgram, inputs: Sequence[Any], rules: LayoutRules, free_boundary: bool = False
) -> list[Any]:
    """Run a result of ``plan.preprocess`` once. Inputs and outputs are ordinary tensors.

    They cross the boundary in their own dim order or, with ``free_boundary``, in the annotated one.
    """
    view, given = Program(program), iter(pytree.tree_leaves(inputs))

    def outside(node: Node) -> Order:
        weight = view.state_name(node) is not None and view.is_constant(node)
        return rules.order(node) if free_boundary or weight else dim_order(value(node))

    stored = []
    for node in view.graph.find_nodes(op="placeholder"):
        item = next(given) if view.state_name(node) is None else view.stored(node)
        stored.append(_store(item, outside(node)) if is_tensor(node) else item)
    with torch.no_grad():
        returned = pytree.tree_leaves(_StoredInterpreter(view.module, rules)(*stored))
    results = zip(view.outputs(), returned, view.write_backs(), strict=True)
    return [
        _load(item, rules.order(node) if free_boundary else dim_order(value(node)))
        if is_tensor(node)
        else item
        for node, item, target in results
        if target is None
    ]


def stored_meaning(
    rules: LayoutRules, node: Node, operands: Mapping[Node, Any], result: Any
) -> Any:
    """What a node gives when its operands are stored as annotated; for ``PassSpec.meaning``."""
    follows_parent = op_name(node) == "getitem" or not rules.is_stored(node)
    if follows_parent or rules.key not in node.meta or bodies(node):
        return result
    stored = {
        source: _store(operands[source], rules.order(source))
        if is_tensor(source)
        else operands[source]
        for source in node.all_input_nodes
    }
    if (
        rules.pins(node) is None
        and kind_of(node) is Kind.UNKNOWN
        and all(
            rules.order(source) == logical(len(rules.order(source)))
            for source in filter(is_tensor, stored)
        )
    ):
        return result  # Not run twice, since it may draw random numbers.
    ours = _execute(node, stored, rules)
    if isinstance(result, torch.Tensor):
        return _reconciled(_load(ours, rules.order(node)), result)
    orders = {user.args[1]: rules.order(user) for user in filter(is_tensor, node.users)}
    return [
        _reconciled(_load(ours[i], orders[i]), r) if i in orders else r
        for i, r in enumerate(result)
    ]


def _reconciled(ours: torch.Tensor, eager: torch.Tensor) -> torch.Tensor:
    """``eager``, if the two differ only by rounding; else ``ours``.

    A kernel adds in another order when it works along other axes. Layout passes must be bit-exact,
    so without this every sum or softmax in a stored order would fail verification. A misplaced
    element is off by about the tensor's own size; the square root of epsilon lies halfway, in
    digits, between that and one rounding.
    """
    if torch.equal(ours, eager):
        return eager
    if ours.shape != eager.shape or not eager.is_floating_point():
        return ours
    slack = torch.finfo(eager.dtype).eps ** 0.5
    size = float(eager.nan_to_num(0, 0, 0).abs().max()) if eager.numel() else 0.0
    return eager if torch.allclose(ours, eager, slack, slack * size, equal_nan=True) else ours


def _store(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    return tensor.permute(order).contiguous()


def _load(stored: torch.Tensor, order: Order) -> torch.Tensor:
    return stored.permute(inverse_permutation(order))


class _StoredInterpreter(BranchInterpreter):
    def __init__(self, module: GraphModule, rules: LayoutRules) -> None:
        super().__init__(module)
        self._rules = rules

    def run_node(self, node: Node) -> Any:
        if node.op == "get_attr" and is_tensor(node):
            return _store(super().run_node(node), self._rules.order(node))
        if node.op != "call_function" or bodies(node):
            return super().run_node(node)
        try:
            return _execute(node, self.env, self._rules)
        except (RuntimeError, IndexError) as error:
            raise PasskitError(f"{node.name} cannot run as stored ({one_line(error)}).") from error


def _execute(node: Node, memory: Mapping[Node, Any], rules: LayoutRules) -> Any:
    args: dict[str, Any] = dict(map_arg(arguments(node), memory.__getitem__))

    def call(**changes: Any) -> Any:
        positional, named = by_schema(node, args | changes)
        return node.target(*positional, **named)  # type: ignore[operator]

    if (pins := rules.pins(node)) is not None:

        def convert(key: str, item: Any, how: Any) -> Any:
            order = tuple(pins.get(key, ()))
            return pytree.tree_map_only(
                torch.Tensor, lambda t: how(t, order) if t.dim() == len(order) else t, item
            )

        return convert(
            "output", call(**{key: convert(key, item, _load) for key, item in args.items()}), _store
        )
    kind = kind_of(node)
    if kind is Kind.PERMUTE or STORAGE_TRANSPOSE in node.meta:
        return _store(args["input"], rules.stored_permutation(node))
    if kind is Kind.RESHAPE:
        sizes = call(input=_load(args["input"], rules.order(operand(node)))).shape
        return args["input"].reshape([sizes[axis] for axis in rules.order(node)])
    if kind is Kind.SIZE and "dim" in args:
        return call(dim=rules.stored_axis(operand(node), args["dim"]))
    if kind is Kind.ALONG_AXES:
        return _along_axes(node, args, call, rules)
    positional: Any
    positional, named = map_arg((node.args, node.kwargs), memory.__getitem__)
    return node.target(*positional, **named)  # type: ignore[operator]


def _along_axes(node: Node, args: dict[str, Any], call: Any, rules: LayoutRules) -> Any:
    name, source = op_name(node), data_operands(node)[0]
    order = rules.order(source)
    if name == "batch_norm":
        result, *rest = call(input=args["input"].movedim(order.index(1), 1))
        return result.movedim(1, order.index(1)).contiguous(), *rest
    if name == "pad":  # Its pairs start from the last axis.
        pairs = dict(
            zip(
                reversed(range(len(order))),
                zip(args["pad"][::2], args["pad"][1::2], strict=True),
                strict=False,
            )
        )
        return call(pad=[amount for axis in reversed(order) for amount in pairs.get(axis, (0, 0))])
    key, axes = AXIS_ARGUMENT[name], [order.index(axis) for axis in axes_of(node)]
    result = call(**{key: axes[0] if isinstance(args[key], int) else axes})
    if not (dropped := dropped_axes(node)):
        return result
    sizes = [
        size for axis, size in enumerate(_load(args["input"], order).shape) if axis not in dropped
    ]
    return result.reshape([sizes[axis] for axis in rules.order(node)])
