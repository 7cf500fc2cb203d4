"""Choose the order in which each node holds its axes, so that the fewest bytes are transposed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from torch.fx import Node

from et_passkit.engine import inverse_permutation, shape, value
from et_passkit.layout import Cut

Order = tuple[int, ...]
Orders = Mapping[Node, Order]
"""A node that is not in it keeps the order that it has."""

_WIDE_PENALTY = 64  # The chips transpose 8 and 16 bits. Wider values lie inside fused operators.


@dataclass(frozen=True)
class View:
    """A node that writes a tensor, or reads it through transposes that add up to ``axes``."""

    node: Node
    axes: Order

    def order(self, orders: Orders) -> Order:
        """How the node wants the tensor's axes."""
        return composed(self.axes, orders[self.node]) if self.node in orders else self.axes


Views = Mapping[Node, Sequence[View]]
"""For each tensor, its own view and then its readers'."""


def composed(first: Sequence[int], second: Sequence[int]) -> Order:
    return tuple(first[axis] for axis in second)


def in_memory(tensor: Node, order: Order) -> Order:
    """Two orders with the same long axes differ by a reshape."""
    return tuple(axis for axis in order if shape(tensor)[axis] != 1)


def cheapest_orders(views: Views, free: Set[Node]) -> Orders:
    """Offer each region of free nodes the order of a neighbour. A minimum cut says who takes it."""
    touching = defaultdict(list)
    for tensor, own in views.items():
        for view in (view for view in own if view.node in free):
            touching[view.node].append((tensor, view))
    orders: Orders = {}
    is_settled = False
    while not is_settled:
        is_settled, tried = True, set[tuple[Node, Order]]()
        for seed in _seeds(views, free, orders):
            if seed in tried:
                continue
            offer = _spread(*seed, views, touching)
            tried.update(offer.items())
            region = {tensor: views[tensor] for node in offer for tensor, _ in touching[node]}
            changed = {**orders, **_accepted(offer, region, orders)}
            if _traffic(region, changed) < _traffic(region, orders):
                orders, is_settled = changed, False
    return {node: order for node, order in orders.items() if list(order) != sorted(order)}


def _seeds(views: Views, free: Set[Node], orders: Orders) -> Iterator[tuple[Node, Order]]:
    """Each free node at a transpose, with the order that would spare it."""
    for tensor, own in views.items():
        wanted = dict.fromkeys(view.order(orders) for view in own)
        for view in (view for view in own if view.node in free):
            held = in_memory(tensor, view.order(orders))
            others = (order for order in wanted if in_memory(tensor, order) != held)
            yield from ((view.node, _matching(view, order)) for order in others)


def _matching(view: View, order: Order) -> Order:
    return composed(inverse_permutation(view.axes), order)


def _spread(
    node: Node, order: Order, views: Views, touching: Mapping[Node, list[tuple[Node, View]]]
) -> Orders:
    """The orders with which no transpose would part a node from the free ones around it."""
    offer, pending = {node: order}, [node]
    while pending:
        for tensor, view in touching[pending.pop()]:
            for other in views[tensor]:
                if other.node in touching and other.node not in offer:
                    offer[other.node] = _matching(other, view.order(offer))
                    pending.append(other.node)
    return offer


def _accepted(offer: Orders, region: Views, orders: Orders) -> Orders:
    """A tensor costs its size once for each order in which some node wants it."""
    cut = Cut()
    variables = {node: cut.variable() for node in offer}
    for tensor, own in region.items():
        wishes, certain = defaultdict(set), set()
        for view in own:
            old, new = (in_memory(tensor, view.order(choice)) for choice in (orders, offer))
            if view.node not in offer or old == new:
                certain.add(old)
            else:
                wishes[Cut.OFF, old].add(variables[view.node])
                wishes[Cut.ON, new].add(variables[view.node])
        for (state, order), wishers in wishes.items():
            if order not in certain:
                cut.charge(state, wishers, _size(tensor))
    for variable in variables.values():  # Between equals, what the backend chose stays.
        cut.charge(Cut.ON, [variable], 0, tie_breakers=1)
    is_on = cut.solve()
    return {node: order for node, order in offer.items() if is_on[variables[node]]}


def _traffic(region: Views, orders: Orders) -> int:
    return sum(
        _size(tensor) * len({in_memory(tensor, view.order(orders)) for view in own})
        for tensor, own in region.items()
    )


def _size(tensor: Node) -> int:
    width = value(tensor).dtype.itemsize
    return math.prod(shape(tensor)) * (width if width <= 2 else _WIDE_PENALTY)
