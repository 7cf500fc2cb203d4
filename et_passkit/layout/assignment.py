"""Find the orders that move the fewest bytes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from torch.fx import Graph, Node

from et_passkit.engine import Program, is_tensor, op_name, shape
from et_passkit.layout.constraints import Choice, ConstraintGraph, Constraints, Read
from et_passkit.layout.cut import OFF, ON, Cut
from et_passkit.layout.kinds import Kind, data_operands, kind_of
from et_passkit.layout.orders import Order, logical, same_bytes
from et_passkit.layout.rules import LayoutRules, stored_bytes


@dataclass(frozen=True)
class Assignment:
    """The order that each node writes, and the order in which it wants each operand.

    A node with several results has the order of its first. Where the order that is wanted is not
    the one that was written, a delegate needs a transpose.
    """

    orders: dict[Node, Order]
    reads: dict[Node, list[tuple[Read, Order]]]
    constants: set[Node]


def assign(program: Program, graph: Graph, rules: LayoutRules, free_boundary: bool) -> Assignment:
    problem = ConstraintGraph(program, graph, rules, free_boundary)
    constants: set[Node] = set()
    for node in graph.nodes:
        if constants.issuperset(node.all_input_nodes) and program.is_constant(node):
            constants.add(node)
    _charge_transposes(problem, constants, rules)
    on = problem.cut.solve()

    assignment = Assignment({}, {}, constants)
    wanted: dict[Node, Order] = {}
    movable = _movable(constants, rules)
    for node, constraints in reversed(problem.constraints.items()):
        if node in movable:
            constraints = _stored_as(node, constraints, wanted.get(node, logical(len(shape(node)))))

        def chosen(choice: Choice, node: Node = node) -> Order:
            return choice.orders[on[choice.variable] and node not in constants]

        if first := next(filter(None, constraints.writes), None):
            assignment.orders[node] = chosen(first)
        assignment.reads[node] = [(read, chosen(read.choice)) for read in constraints.reads]
        for read, order in assignment.reads[node]:
            if len(order) == len(shape(read.source)):
                wanted[read.source] = order
    return assignment


def _charge_transposes(problem: ConstraintGraph, constants: set[Node], rules: LayoutRules) -> None:
    """A tensor costs its size once for each order that it exists in, whoever needs it."""
    forms: dict[tuple[Node, int], list[Choice]] = defaultdict(list)
    for constraints in problem.constraints.values():
        for read in constraints.reads:
            if read.source in constants:
                continue
            rank, wanted = len(shape(read.source)), len(read.choice.orders[0])
            forms[read.source, wanted].append(read.choice)
            if wanted != rank:  # It is read in the logical order, and gets leading axes of one.
                forms[read.source, rank].append(Choice.fixed(logical(rank)))
    for (source, rank), choices in forms.items():
        if rank not in rules.preferred:
            continue
        own = problem.constraints[source].writes[0] if rank == len(shape(source)) else None
        choices.append(own or Choice.fixed(logical(rank)))
        _charge(problem.cut, source, choices, (logical(rank), tuple(rules.preferred[rank])))


def _charge(cut: Cut, source: Node, choices: list[Choice], orders: tuple[Order, Order]) -> None:
    sizes = (1,) * (len(orders[0]) - len(shape(source))) + shape(source)
    variables = {
        orders.index(choice.orders[0]) if choice.variable == OFF else choice.variable
        for choice in choices
        if choice.orders[0] in orders
    }
    # Where both orders are the same bytes, a reshape converts; we still prefer to have none.
    cost = (0, 1) if same_bytes(sizes, orders[0], sizes, orders[1]) else (stored_bytes(source), 0)
    for state in (OFF, ON):
        cut.charge(state, variables, *cost)


def _movable(constants: set[Node], rules: LayoutRules) -> set[Node]:
    """The weights, and their casts and dequantizes, which can be stored in any order at all."""
    found: set[Node] = set()
    for node in sorted(filter(is_tensor, constants)):
        if node.op != "call_function" or (
            op_name(node) in ("dequantize", "quantize", "to", "clone")
            and rules.pins(node) is None
            and kind_of(node) is not Kind.UNKNOWN
            and data_operands(node)[0] in found
        ):
            found.add(node)
    return found


def _stored_as(node: Node, constraints: Constraints, order: Order) -> Constraints:
    choice = Choice.fixed(order)
    data = data_operands(node) if constraints.reads else []
    return Constraints(
        [Read(r.source, choice) if r.source in data else r for r in constraints.reads], [choice]
    )
