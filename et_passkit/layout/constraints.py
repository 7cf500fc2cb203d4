"""State, for each node of a graph, which orders it can read and write."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from et_passkit.contracts.errors import PasskitError
from et_passkit.engine import (
    Program,
    arguments,
    is_tensor,
    op_name,
    operand,
    permutation_of,
    same_size,
    shape,
    value,
)
from et_passkit.engine.internals import pytree
from et_passkit.engine.sizes import dim_order
from et_passkit.layout import view_permutes
from et_passkit.layout.cut import OFF, ON, Cut
from et_passkit.layout.kinds import Kind, data_operands, dropped_axes, kind_of
from et_passkit.layout.orders import Order, logical, same_bytes, without
from et_passkit.layout.rules import LayoutRules, Pins


@dataclass(frozen=True)
class Choice:
    """The first of two orders while a variable of the cut is off, the second while it is on."""

    variable: int
    orders: tuple[Order, Order]

    @classmethod
    def fixed(cls, order: Order) -> Choice:
        return cls(OFF, (order, order))


@dataclass(frozen=True)
class Read:
    """An operand in the order that a node wants, which is of higher rank where it broadcasts.

    ``position`` is the index of the one argument meant, where an operand may appear twice.
    """

    source: Node
    choice: Choice
    position: int | None = None


@dataclass
class Constraints:
    """``writes`` has one entry for each result of a node, None for those that are no tensors."""

    reads: list[Read] = field(default_factory=list)
    writes: list[Choice | None] = field(default_factory=list)


class ConstraintGraph:
    """The constraints of a graph's nodes, in terms of the variables of one cut."""

    def __init__(
        self, program: Program, graph: Graph, rules: LayoutRules, free_boundary: bool
    ) -> None:
        self.cut = Cut()
        self.constraints: dict[Node, Constraints] = {}
        self._program, self._rules = program, rules
        self._is_root = graph is program.graph
        self._free_boundary = free_boundary and self._is_root
        self._pairs = {
            node: pair for node in graph.nodes if (pair := view_permutes.find(node, rules))
        }
        self._bypassed = {node for pair in self._pairs.values() for node in pair.between}
        for node in graph.nodes:
            self.constraints[node] = self._constraints_of(node)

    def _constraints_of(self, node: Node) -> Constraints:
        if node.op == "output":
            return self._output(node)
        if node.op != "call_function":
            return Constraints(writes=[self._input(node) if is_tensor(node) else None])
        if op_name(node) == "getitem" and is_tensor(node):
            results = self.constraints[operand(node)].writes
            index = node.args[1]
            assert isinstance(index, int)
            return Constraints(writes=[results[index]])
        if (pins := self._rules.pins(node)) is not None:
            return self._pinned(node, pins)
        kind = kind_of(node)
        if kind is Kind.SIZE:
            return Constraints()
        if kind is Kind.UNKNOWN:
            return self._all_by(node, OFF)
        if kind is Kind.PERMUTE:
            return self._permute(node)
        if kind is Kind.RESHAPE or (kind is Kind.ALONG_AXES and dropped_axes(node)):
            return self._reshape(node, kind)
        variable = OFF if node in self._bypassed else self.cut.variable()
        return (
            self._elementwise(node, variable)
            if kind is Kind.ELEMENTWISE
            else self._along(node, variable)
        )

    def _choice(self, variable: int, rank: int) -> Choice:
        return Choice(
            variable, (logical(rank), tuple(self._rules.preferred.get(rank, logical(rank))))
        )

    def _free(self, node: Node) -> Choice:
        return self._choice(self.cut.variable(), len(shape(node)))

    def _input(self, node: Node) -> Choice:
        name = self._program.state_name(node)
        if self._free_boundary and name is None and node.name not in self._program.mutated:
            return self._free(node)
        return self._as_declared(node)

    def _output(self, node: Node) -> Constraints:
        reads = []
        returned = pytree.tree_leaves(node.args[0])
        targets = self._program.write_backs() if self._is_root else [None] * len(returned)
        for position, (source, target) in enumerate(zip(returned, targets, strict=True)):
            if is_tensor(source):
                free = self._free_boundary and target is None
                reads.append(
                    Read(
                        source, self._free(source) if free else self._as_declared(source), position
                    )
                )
        return Constraints(reads)

    def _as_declared(self, node: Node) -> Choice:
        """A branch is an unknown operator to the graph around it, so its boundary is logical."""
        return Choice.fixed(dim_order(value(node)) if self._is_root else logical(len(shape(node))))

    def _pinned(self, node: Node, pins: Pins) -> Constraints:
        args = arguments(node)
        if unknown := pins.keys() - args.keys() - {"output"}:
            raise PasskitError(
                f"the rules pin {', '.join(unknown)} of {op_name(node)}, whose arguments are "
                f"{', '.join(args)}"
            )

        def pin(key: str, tensor: torch.Tensor) -> Choice:
            order = tuple(pins.get(key, ()))
            return Choice.fixed(order if len(order) == tensor.dim() else logical(tensor.dim()))

        reads = [
            Read(source, pin(key, value(source)), position)
            for position, (key, argument) in enumerate(args.items())
            for source in filter(is_tensor, pytree.tree_leaves(argument))
        ]
        return Constraints(reads, [None if r is None else pin("output", r) for r in _results(node)])

    def _all_by(self, node: Node, variable: int) -> Constraints:
        sources = filter(is_tensor, node.all_input_nodes)
        return Constraints(
            [Read(source, self._choice(variable, len(shape(source)))) for source in sources],
            [None if r is None else self._choice(variable, r.dim()) for r in _results(node)],
        )

    def _elementwise(self, node: Node, variable: int) -> Constraints:
        own = self._choice(variable, len(shape(node)))
        sources = filter(is_tensor, node.all_input_nodes)
        # One element of lower rank broadcasts alike in every order.
        sized = (s for s in sources if len(shape(s)) == len(shape(node)) or not _is_single(s))
        return Constraints([Read(source, own) for source in sized], [own])

    def _along(self, node: Node, variable: int) -> Constraints:
        data = data_operands(node)
        rank = len(shape(data[0]))
        sources = filter(is_tensor, node.all_input_nodes)
        return Constraints(
            [Read(s, self._choice(variable if s in data else OFF, len(shape(s)))) for s in sources],
            [
                self._choice(variable if r.dim() == rank else OFF, r.dim())
                for r in _results(node)
                if r is not None
            ],
        )

    def _permute(self, node: Node) -> Constraints:
        source = operand(node)
        ends = [
            self._choice(OFF if n in self._bypassed else self.cut.variable(), len(shape(n)))
            for n in (source, node)
        ]
        dims = permutation_of(node) or ()
        moves_nothing = [
            states
            for states in itertools.product((OFF, ON), repeat=2)
            if same_bytes(
                shape(source), ends[0].orders[states[0]],
                shape(source), tuple(dims[axis] for axis in ends[1].orders[states[1]]),
            )
        ]  # fmt: skip
        if len(moves_nothing) == 1:  # With these orders, the permute itself moves nothing.
            for end, state in zip(ends, moves_nothing[0], strict=True):
                self.cut.charge(1 - state, [end.variable], 0, tie_breakers=1)
        return Constraints([Read(source, ends[0])], [ends[1]])

    def _reshape(self, node: Node, kind: Kind) -> Constraints:
        """A side that keeps the bytes in both its orders is free; else the two may be tied."""
        source = operand(node)
        before, after = (self._choice(OFF, len(shape(end))).orders for end in (source, node))

        def keeps_bytes(read: int, written: int) -> bool:
            if kind is Kind.RESHAPE:
                return same_bytes(shape(source), before[read], shape(node), after[written])
            left = without(before[read], dropped_axes(node))
            return same_bytes(shape(node), left, shape(node), after[written])

        pair = self._pairs.get(node)
        reads_any = keeps_bytes(ON, OFF) or (pair is not None and pair.permute > node)
        writes_any = keeps_bytes(OFF, ON) or (pair is not None and pair.permute < node)
        tied = keeps_bytes(ON, ON) and not (reads_any or writes_any)
        reading = (
            self.cut.variable() if (reads_any or tied) and source not in self._bypassed else OFF
        )
        writing = self.cut.variable() if writes_any and node not in self._bypassed else OFF
        return Constraints(
            [Read(source, Choice(reading, before))], [Choice(reading if tied else writing, after)]
        )


def _results(node: Node) -> list[torch.Tensor | None]:
    results = value(node) if isinstance(value(node), list | tuple) else [value(node)]
    return [result if isinstance(result, torch.Tensor) else None for result in results]


def _is_single(node: Node) -> bool:
    return all(same_size(size, 1) for size in shape(node))
