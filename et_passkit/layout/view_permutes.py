"""Let a permute absorb the transpose that a view next to it would need.

``flatten(2).transpose(1, 2)`` of a channels-last tensor moves nothing, but its rank-3 middle would
have to be stored in an order of its own. Instead the pair is spelled so that the middle is logical:

    permute(view(x))  ->  permute(view(permute(x, order of x)))

The inner permute is a mere reshape of the stored bytes. A view after a permute is the mirror image.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node

from et_passkit.engine import (
    Editor,
    arguments,
    input_qparams,
    inverse_permutation,
    only_user,
    op_name,
    operand,
    output_qparams,
    shape,
)
from et_passkit.engine.quantization import qparams_of
from et_passkit.layout.orders import Order, logical, order_with_same_bytes, same_bytes
from et_passkit.layout.rules import LayoutRules


@dataclass(frozen=True)
class ViewPermute:
    """A view and a permute next to each other, in either order.

    ``between`` holds the results from the first of the two up to the operand of the second.

    ``outer`` is the preferred order at the far end of the view, and ``inner`` the order of those
    results that has the same bytes.
    """

    view: Node
    permute: Node
    between: tuple[Node, ...]
    outer: Order
    inner: Order


def find(view: Node, rules: LayoutRules) -> ViewPermute | None:
    if op_name(view) != "view" or rules.pins(view) is not None:
        return None
    source = operand(view)
    ends = [
        tuple(rules.preferred.get(len(shape(end)), logical(len(shape(end)))))
        for end in (source, view)
    ]
    if same_bytes(shape(source), ends[0], shape(view), ends[1]):
        return None

    after = [view]
    while (user := only_user(after[-1])) and _keeps_positions(user):
        after.append(user)
    if user and (found := _pair(view, user, after, source, ends[0], rules)):
        return found
    before = [source]
    while only_user(before[0]) and _keeps_positions(before[0]):
        before.insert(0, operand(before[0]))
    return _pair(view, before[0], before, view, ends[1], rules) if only_user(before[0]) else None


def _pair(
    view: Node, permute: Node, between: list[Node], far: Node, outer: Order, rules: LayoutRules
) -> ViewPermute | None:
    if op_name(permute) != "permute" or rules.pins(permute) is not None:
        return None
    if same_bytes(shape(far), outer, shape(far), logical(len(outer))):
        return None
    inner = order_with_same_bytes(shape(far), outer, shape(between[0]))
    return None if inner is None else ViewPermute(view, permute, tuple(between), outer, inner)


def _keeps_positions(node: Node) -> bool:
    return op_name(node) in ("quantize", "dequantize") and qparams_of(node) is not None


def respell(pair: ViewPermute, edit: Editor) -> Node:
    """Respell the pair. The result stands for the later one; the other new nodes are logical."""
    view, permute = pair.view, pair.permute
    sizes, dims = arguments(view)["size"], arguments(permute)["dims"]
    if view < permute:
        source = operand(view)
        result = edit.requantize(edit.permute(source, pair.outer), input_qparams(source))
        result = edit.reshape(result, [sizes[axis] for axis in pair.inner])
    else:
        result = edit.permute(operand(permute), [dims[axis] for axis in pair.inner])
    for node in pair.between[1:]:
        result = edit.call_like(node, input=result)
    if view < permute:
        position = inverse_permutation(pair.inner)
        return edit.permute(result, [position[dim] for dim in dims])
    result = edit.reshape(result, [sizes[axis] for axis in pair.outer])
    return edit.permute(
        edit.requantize(result, output_qparams(view)), inverse_permutation(pair.outer)
    )
