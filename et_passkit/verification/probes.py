"""Choose the inputs on which a change is tried."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from et_passkit.engine.ops import MOVEMENTS, op_name, value
from et_passkit.engine.program import Program
from et_passkit.engine.sizes import Binding
from et_passkit.verification import edge_values
from et_passkit.verification.change import LAYERS, Change
from et_passkit.verification.dynamic_sizes import DynamicSizes
from et_passkit.verification.samples import EXAMPLE, Sample, vary

# Times 32, inputs of unit size reach the flat ends of relu6 and sigmoid. Divided by 64, their
# variance is near enough to the usual epsilon of 1e-5 for that to matter.
_SCALES = {"varied inputs": 1.0, "large inputs": 32.0, "small inputs": 1 / 64}
# The widest first, until the program takes them. Indices must fit their table.
_INTEGER_RANGES = ((-100, 100), (0, 100), (0, 7), (0, 3), (0, 2))
_MOST_ROUNDS = 8  # Of the constants, where an input is too small to hold them all at once.
_LINEAR = MOVEMENTS | LAYERS | {"batch_norm", "sym_size"}

Fill = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Probe:
    """Alternatives, of which the first that the program accepts is used.

    Attributes:
        is_general: Whether it is the same for every change, so that its results can be kept.
        gap: What the verdict says if the program accepts none.
    """

    name: str
    candidates: Iterable[Sample]
    is_general: bool = True
    gap: str = ""


class Probes:
    """The probes for the changes to one program. Each draws the same values every time.

    Without ``injects``, only inputs are chosen: a plugin's kernel may bound a layer's result.
    """

    def __init__(self, program: Program, example: tuple[Any, ...], injects: bool) -> None:
        self._injects = injects
        self._fakes = [value(node) for node in program.user_inputs()]
        self._sizes = DynamicSizes(program, example)
        self._example = Sample(EXAMPLE, example, self._sizes.example).as_declared_by(program)

    def of(self, change: Change) -> Iterator[Probe]:
        yield Probe(EXAMPLE, [self._example])
        for label, scale in _SCALES.items():
            yield Probe(label, self._varied(label, scale=scale), gap=f"not run on {label}")
        for symbol in self._sizes.example:
            yield from self._other_sizes(symbol)
        if not change.is_exact:
            yield from self._edge_cases(change)

    def positive(self) -> Probe:
        return self._filled("positive inputs", torch.abs)

    @functools.cached_property
    def untried_sizes(self) -> list[str]:
        """What a verdict must admit about the ranges of dynamic sizes."""
        reached = {s: self._sizes.largest_affordable(s) for s in self._sizes.example}
        beyond = (s for s, size in reached.items() if size < self._sizes.limits(s)[1])
        return [f"{symbol} was not tried above {reached[symbol]}" for symbol in beyond]

    def _other_sizes(self, symbol: sympy.Symbol) -> Iterator[Probe]:
        def samples(choose: Callable[[sympy.Symbol], Iterable[Binding]]) -> Iterator[Sample]:
            for sizes in choose(symbol):
                yield from self._varied(f"inputs with {symbol}={sizes[symbol]}", sizes)

        gap = "a dynamic size has no second value that the program accepts"
        yield Probe(f"another {symbol}", samples(self._sizes.near), gap=gap)
        yield Probe(f"the smallest {symbol}", samples(self._sizes.smallest))
        yield Probe(f"the largest {symbol}", samples(self._sizes.largest))

    def _edge_cases(self, change: Change) -> Iterator[Probe]:
        changed = change.removed | change.added
        is_linear = all(op_name(node) in _LINEAR for node in changed)
        # An approximation may rest on the range that a layer's weights allow.
        exempt = is_linear or not self._injects or change.spec.approximates is not None
        layers = frozenset[Node]() if exempt else change.layers_before
        tensors = [item for item in self._example.values if isinstance(item, torch.Tensor)]
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]

        # Quantizing a NaN is undefined, so a quantized program promises nothing for one.
        if not change.spec.assumes_finite and not change.difference.before.is_quantized:
            label = "inputs with NaN and infinities"
            if floats:
                yield self._filled(label, edge_values.with_non_finite, is_finite=False)
            if layers:
                label = "NaN and infinities from the layer before"
                yield self._filled(label, edge_values.with_non_finite, layers, is_finite=False)
        if any(map(_is_integer, tensors)):
            yield Probe("other integers", self._other_integers())
        if is_linear:
            return
        constants = edge_values.constants_of(change)
        room = max((tensor.numel() for tensor in tensors), default=1) or 1
        rounds = min(math.ceil(edge_values.POOL_GROWTH * (len(constants) + 1) / room), _MOST_ROUNDS)
        for injected in dict.fromkeys((frozenset[Node](), layers)):
            where = " from the layer before" if injected else ""
            yield self._filled(f"zeros{where}", torch.zeros_like, injected)
            for turn in range(1 if injected else rounds):
                fill = functools.partial(edge_values.near_constants, constants, turn)
                probe = self._filled(f"the graph's constants{where}", fill, injected)
                yield replace(probe, is_general=False)

    def _varied(
        self, label: str, sizes: Binding | None = None, scale: float = 1
    ) -> Iterator[Sample]:
        sizes = self._sizes.example if sizes is None else sizes
        generator = torch.Generator().manual_seed(sum(label.encode()))
        # Drawn integers may break a rule that we cannot see, such as offsets being sorted.
        for draw_integers in (True, False):
            pairs = zip(self._example.values, self._fakes, strict=True)
            drawn = (vary(*pair, sizes, scale, draw_integers, generator) for pair in pairs)
            yield Sample(label, tuple(drawn), sizes)

    def _filled(
        self, label: str, fill: Fill, layers: frozenset[Node] = frozenset(), is_finite: bool = True
    ) -> Probe:
        """The example, with either its inputs or the results of some layers overwritten."""

        def candidates() -> Iterator[Sample]:
            plain = replace(self._example, label=label, is_finite=is_finite)
            if layers:
                yield replace(plain, injected=layers, fill=fill)
                return
            for wanted in (
                (_is_number, torch.is_floating_point) if is_finite else (torch.is_floating_point,)
            ):
                yield replace(plain, values=_overwritten(plain.values, wanted, fill))

        return Probe(label, candidates(), is_general=not layers)

    def _other_integers(self) -> Iterator[Sample]:
        generator = torch.Generator().manual_seed(0)
        for low, high in _INTEGER_RANGES:

            def draw(like: torch.Tensor, low: int = low, high: int = high) -> torch.Tensor:
                least = max(low, torch.iinfo(like.dtype).min)
                return torch.randint(least, high + 1, like.shape, generator=generator)

            values = _overwritten(self._example.values, _is_integer, draw)
            yield replace(self._example, label=f"integers from {low} to {high}", values=values)


def _overwritten(
    values: tuple[Any, ...], wanted: Callable[[torch.Tensor], bool], fill: Fill
) -> tuple[Any, ...]:
    return tuple(
        torch.empty_like(item).copy_(fill(item.detach()))
        if isinstance(item, torch.Tensor) and wanted(item)
        else item
        for item in values
    )


def _is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _is_number(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or _is_integer(tensor)
