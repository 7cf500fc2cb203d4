"""Read arithmetic as a formula, so that the order and grouping of its factors do not matter."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Node

from et_passkit.engine import (
    Program,
    arguments,
    is_tensor,
    nodes_between,
    op_name,
    require,
    require_private,
    shape,
    users,
    value,
)

_MOST_NODES = 24  # Twice a layer norm's longest spelling. It bounds the time that sympy takes.
_RULES: dict[str, Callable[..., sympy.Expr]] = {
    "add": lambda input, other, alpha=1: input + alpha * other,
    "sub": lambda input, other, alpha=1: input - alpha * other,
    "rsub": lambda input, other, alpha=1: other - alpha * input,
    "mul": lambda input, other: input * other,
    "div": lambda input, other: input / other,
    "pow": lambda input, exponent: input**exponent,
    "square": lambda input: input**2,
    "sqrt": lambda input: sympy.sqrt(input),
    "rsqrt": lambda input: 1 / sympy.sqrt(input),
    "reciprocal": lambda input: 1 / input,
    "neg": lambda input: -input,
}


class _NotArithmetic(Exception):
    pass


class Formulas:
    """The values of nodes in terms of some ``known`` ones, of numbers, and of weights.

    Attributes:
        weights: The constant tensor that each symbol of our own making stands for.
    """

    def __init__(self, program: Program, known: Mapping[Node, sympy.Expr]) -> None:
        self.weights: dict[sympy.Symbol, torch.Tensor] = {}
        self._program = program
        self._known = dict(known)

    def of(self, node: Node) -> sympy.Expr | None:
        """None if the node depends on anything else, or on other operators than arithmetic."""
        try:
            return self._read(node, iter(range(_MOST_NODES)), {})
        except _NotArithmetic:
            return None

    def downstream(self, start: Node) -> Iterator[tuple[Node, sympy.Expr]]:
        """The nodes that depend on a node and have a formula, in graph order."""
        pending, seen = sorted(users(start)), set(users(start))
        while pending and len(seen) < _MOST_NODES:
            node = heapq.heappop(pending)
            if (formula := self.of(node)) is not None:
                yield node, formula
                for user in set(users(node)) - seen:
                    seen.add(user)
                    heapq.heappush(pending, user)

    def evaluate(self, formula: sympy.Expr) -> torch.Tensor | None:
        """The value of a formula of weights and numbers alone."""
        symbols = list(formula.free_symbols)
        if not formula.free_symbols <= self.weights.keys() or not formula.is_rational_function():
            return None
        result = sympy.lambdify(symbols, formula, "math")(*map(self.weights.get, symbols))
        return torch.as_tensor(result, dtype=torch.float32)

    def _read(self, item: Any, budget: Iterator[int], done: dict[Node, Any]) -> sympy.Expr:
        if not isinstance(item, Node):
            if not isinstance(item, int | float) or not math.isfinite(item):
                raise _NotArithmetic
            return sympy.Rational(item)  # Exact, so that equal terms cancel.
        if item in self._known or item in done:
            return self._known.get(item, done.get(item))
        if not is_tensor(item) or next(budget, None) is None:
            raise _NotArithmetic
        if (constant := self._program.constant(item)) is not None:
            if constant.numel() == 1:
                return self._read(constant.item(), budget, done)
            self.weights[symbol := sympy.Symbol(f"w_{item.name}", real=True)] = constant
            return symbol
        given = {key: part for key, part in arguments(item).items() if part is not None}
        if op_name(item) not in _RULES or value(item).dtype != torch.float32:
            raise _NotArithmetic
        parts = {key: self._read(part, budget, done) for key, part in given.items()}
        if "exponent" in parts and parts["exponent"] * 2 not in range(-8, 9):
            raise _NotArithmetic  # Exact powers such as 0.3 are slow, and no pattern has them.
        done[item] = _RULES[op_name(item)](**parts)
        if done[item].has(sympy.I, sympy.zoo, sympy.nan):
            raise _NotArithmetic
        return done[item]


def scalar(item: Any, program: Program) -> float | None:
    """The number that an argument is, as a literal or as a constant tensor."""
    if isinstance(item, Node):
        single = is_tensor(item) and all(isinstance(n, int) and n == 1 for n in shape(item))
        constant = program.constant(item) if single else None
        return None if constant is None else constant.item()
    return item if isinstance(item, int | float) else None


def require_replaceable(x: Node, result: Node, program: Program) -> None:
    """Refuse unless one operator on ``x``, called at ``result``, can stand for the arithmetic."""
    nodes = nodes_between(x, result, program)
    require(value(x).dtype == value(result).dtype == torch.float32, "it is not in float32")
    require(len(shape(x)) == len(shape(result)), "a constant raises its rank")
    require(not program.is_written(x, after=nodes[0].prev), "its input is changed in place")
    require_private(nodes)
    for node in nodes[:-1]:
        reread = len(users(node)) > 1 and program.is_written(node)
        require(not reread, f"{node.name} is read twice and changed in place")
