"""A vendor's layout rules, and what a backend asks of a program that was annotated with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit.contracts.errors import PasskitError
from et_passkit.engine import (
    Program,
    inverse_permutation,
    is_tensor,
    normalize_axis,
    op_name,
    operand,
    permutation_of,
    shape,
    users,
    value,
)
from et_passkit.engine.ops import STORAGE_TRANSPOSE
from et_passkit.engine.sizes import example_size, same_size
from et_passkit.layout.orders import Order, logical

Pins = Mapping[str, Order]


@dataclass(frozen=True)
class Traffic:
    """The storage transposes of a program, and the bytes that they move at the example's sizes."""

    transposes: int
    bytes: int


@dataclass(frozen=True)
class LayoutRules:
    """What a backend needs of storage orders.

    Attributes:
        key: The key of ``node.meta`` that receives each tensor's order.
        preferred: By rank, the one order that is tried beside the logical one. It wins ties.
        pins: For an operator that needs fixed orders, gives them by argument name (see
            `arguments`) and under "output"; what it leaves out is logical. None for the others.
    """

    key: str
    preferred: Mapping[int, Order]
    pins: Callable[[Node], Pins | None]

    def __post_init__(self) -> None:
        for rank, order in self.preferred.items():
            if sorted(order) != list(range(rank)):
                raise PasskitError(f"{order} is no order for rank {rank}. List each axis once.")

    def order(self, node: Node) -> Order:
        return tuple(node.meta.get(self.key, logical(len(shape(node)))))

    def stored_shape(self, node: Node) -> tuple[Any, ...]:
        sizes = shape(node)
        return tuple(sizes[axis] for axis in self.order(node))

    def stored_axis(self, node: Node, axis: int) -> int:
        """Where a logical axis of a node, which may be negative, lies in its stored shape."""
        order = self.order(node)
        return order.index(normalize_axis(axis, len(order)))

    def stored_permutation(self, node: Node) -> Order:
        """What a permute or a storage transpose does to the axes of its stored operand."""
        source, order = operand(node), self.order(node)
        dims = permutation_of(node) or logical(len(order))
        position = inverse_permutation(self.order(source))
        return tuple(position[dims[axis]] for axis in order)

    def moves_bytes(self, node: Node) -> bool:
        """False for a permute that these orders have reduced to a reshape."""
        sizes = self.stored_shape(operand(node))
        moved = [axis for axis in self.stored_permutation(node) if not same_size(sizes[axis], 1)]
        return moved != sorted(moved)

    def boundary(self, program: ExportedProgram) -> tuple[list[Order], list[Order]]:
        """The orders of a program's tensor inputs, and of its tensor outputs."""
        view = Program(program)
        outputs = zip(view.outputs(), view.write_backs(), strict=True)
        returned = [node for node, target in outputs if target is None]
        return (
            [self.order(node) for node in view.user_inputs() if is_tensor(node)],
            [self.order(node) for node in returned if is_tensor(node)],
        )

    def traffic(self, program: ExportedProgram) -> Traffic:
        inserted = [node for node in Program(program).nodes() if STORAGE_TRANSPOSE in node.meta]
        return Traffic(len(inserted), sum(map(stored_bytes, inserted)))

    def is_stored(self, node: Node) -> bool:
        """Whether a node's graph has its transposes, so that it can be serialised node by node."""
        return node.graph.output_node().meta.get("stored_by") == self.key


def stored_bytes(node: Node) -> int:
    """A tensor's size in memory. Next to a quantize or dequantize, only its codes are stored."""
    coded = operand(node) if op_name(node) == "dequantize" else node
    readers = users(node)
    if readers and all(op_name(user) == "quantize" for user in readers):
        coded = readers[0]
    return math.prod(map(example_size, shape(node))) * value(coded).dtype.itemsize
