"""Other values for a program's dynamic sizes: a near one, and both ends of each range."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch

from et_passkit.engine.ops import is_tensor, shape, value
from et_passkit.engine.program import Program
from et_passkit.engine.sizes import Binding, expression
from et_passkit.engine.values import fake_mode

# The elements that one run may compute: 64 MiB of float32, to keep a probe under a second or so,
# or a few times the example's where that is more.
_ELEMENTS, _TIMES_THE_EXAMPLE = 2**24, 4
_STAND_IN_FOR_UNBOUNDED = 2**16 + 1  # Past what the 16-bit counters of an NPU hold.
_LONGEST_PERIOD = 64  # Guards ask for multiples of a model's total stride, which is at most this.


class DynamicSizes:
    """Each method yields bindings that differ from the example's in one symbol, the best first."""

    def __init__(self, program: Program, example: Sequence[Any]) -> None:
        self.example = _bind(example, [value(node) for node in program.user_inputs()])
        self._program = program
        self._environment: Any = fake_mode(program).shape_env

    def limits(self, symbol: sympy.Symbol) -> tuple[int, float]:
        exported = self._program.exported
        declared = exported.range_constraints.get(symbol) if exported else None
        limits = declared or self._environment.var_to_range[symbol]
        upper = int(limits.upper) if limits.upper.is_Integer else math.inf
        return max(int(limits.lower), 1) if limits.lower.is_Integer else 1, upper

    def near(self, symbol: sympy.Symbol) -> Iterator[Binding]:
        size = self.example[symbol]
        steps = (1, -1, 2, -2, 3, -3, 4, -4, 8, -8, 16, -16, 32, -32, size, -size // 2)
        return self._admitted(symbol, dict.fromkeys(size + step for step in steps))

    def smallest(self, symbol: sympy.Symbol) -> Iterator[Binding]:
        lower = self.limits(symbol)[0]
        end = min(lower + _LONGEST_PERIOD, self.example[symbol])
        return self._admitted(symbol, range(lower, end))

    def largest(self, symbol: sympy.Symbol) -> Iterator[Binding]:
        upper = self.largest_affordable(symbol)
        end = max(upper - _LONGEST_PERIOD, self.example[symbol])
        return self._admitted(symbol, range(upper, end, -1))

    def largest_affordable(self, symbol: sympy.Symbol) -> int:
        shapes = (shape(node) for node in self._program.nodes() if is_tensor(node))
        total = sympy.Add(*(sympy.Mul(*map(expression, sizes)) for sizes in shapes))
        unknown = dict.fromkeys(total.free_symbols, 1)  # Sizes that depend on data.

        def elements(size: int) -> int:
            return int(sympy.sympify(total.xreplace(unknown | self.example | {symbol: size})))

        size, upper = self.example[symbol], self.limits(symbol)[1]
        budget = max(_ELEMENTS + elements(size), _TIMES_THE_EXAMPLE * elements(size))
        largest = int(upper) if math.isfinite(upper) else max(_STAND_IN_FOR_UNBOUNDED, size)
        while largest > size and elements(largest) > budget:
            largest = (largest + size) // 2
        return largest

    def _admitted(self, symbol: sympy.Symbol, sizes: Iterable[int]) -> Iterator[Binding]:
        lower, upper = self.limits(symbol)
        for size in sizes:
            binding = {**self.example, symbol: size}
            guards = (guard.expr.xreplace(binding) for guard in self._environment.guards)
            if lower <= size <= upper and sympy.false not in guards:
                yield binding


def _bind(example: Sequence[Any], expected: Sequence[Any]) -> dict[sympy.Symbol, int]:
    binding: dict[sympy.Symbol, int] = {}
    for item, fake in zip(example, expected, strict=True):
        if isinstance(fake, torch.SymInt):
            item, fake = [item], [fake]
        elif isinstance(fake, torch.Tensor):
            item, fake = item.shape, fake.shape
        else:
            continue
        for actual, size in zip(item, fake, strict=True):
            unknown = sympy.sympify(expression(size).xreplace(binding))
            if len(unknown.free_symbols) == 1:
                (symbol,) = unknown.free_symbols
                roots = [actual] if unknown == symbol else sympy.solve(unknown - actual, symbol)
                if roots:
                    binding[symbol] = int(roots[0])
    return binding
