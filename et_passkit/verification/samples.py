"""The inputs on which programs are compared: the examples, and seeded variations of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import value
from et_passkit.engine.program import Program, is_real
from et_passkit.engine.sizes import (
    Binding,
    dim_order,
    evaluate,
    example_size,
    expression,
    is_static,
)
from et_passkit.engine.values import fake_mode
from et_passkit.errors import PasskitError

# Wide inputs reach the flat ends of activations; narrow ones make an epsilon matter.
_SCALES = {"varied inputs": 1.0, "large inputs": 32.0, "small inputs": 1 / 64}
_CODES = (torch.int8, torch.uint8, torch.int16)
EXAMPLE = "the example"


@dataclass(frozen=True)
class Sample:
    """One value for each user input, and the sizes that this gives the program's symbols."""

    label: str
    values: tuple[Any, ...]
    binding: Binding

    def as_declared_by(self, program: Program) -> Sample:
        """The same values, in the dim orders that a program's inputs have."""
        fakes = map(value, program.user_inputs())
        return replace(self, values=tuple(map(_in_order_of, self.values, fakes)))


def example_values(program: Program, given: Sequence[Any] | None) -> tuple[Any, ...]:
    """The caller's inputs, else the program's examples, else made-up ones; as a flat tuple."""
    expected = [value(node) for node in program.user_inputs()]
    if given is not None:
        flat = tuple(pytree.tree_leaves(given))
        if problem := misfit(flat, expected):
            raise PasskitError(f"The inputs do not fit the program: {problem}.")
        return flat
    examples = program.exported.example_inputs if program.exported else None
    flat = tuple(pytree.tree_leaves(examples)) if examples else ()
    has_values = all(is_real(item) for item in flat if isinstance(item, torch.Tensor))
    if examples and has_values and not misfit(flat, expected):
        return flat
    generator = torch.Generator().manual_seed(0)
    return tuple(make_up(fake, generator) for fake in expected)


def misfit(values: Sequence[Any], expected: Sequence[Any]) -> str | None:
    """Why some values cannot be inputs with these fake values, if there is a reason."""
    if len(values) != len(expected):
        return f"it takes {len(expected)} inputs, not {len(values)}"
    for position, (item, fake) in enumerate(zip(values, expected, strict=True)):
        if not isinstance(fake, torch.Tensor):
            continue
        wanted = f"input {position} must be {fake.dtype} of shape {list(fake.shape)}"
        if not isinstance(item, torch.Tensor):
            return f"{wanted}, not a {type(item).__name__}"
        sizes = zip(item.shape, fake.shape, strict=False)
        fits = item.dim() == fake.dim() and all(not is_static(s) or s == n for n, s in sizes)
        if not fits or item.dtype != fake.dtype:
            return f"{wanted}, not {item.dtype} of shape {list(item.shape)}"
    return None


def sample_groups(program: Program, example: tuple[Any, ...]) -> Iterator[Iterator[Sample]]:
    """Groups of alternatives. From each, the first sample that the program accepts is used."""
    expected = [value(node) for node in program.user_inputs()]
    example = tuple(map(_in_order_of, example, expected))
    binding = _bind(example, expected)
    generator = torch.Generator().manual_seed(1)

    def variations(label: str, sizes: Binding, scale: float) -> Iterator[Sample]:
        # Drawn integers may break a rule that we cannot see, such as offsets being sorted.
        for draw_integers in (True, False):
            pairs = zip(example, expected, strict=True)
            drawn = (_vary(*pair, sizes, scale, draw_integers, generator) for pair in pairs)
            yield Sample(label, tuple(drawn), sizes)

    yield iter([Sample(EXAMPLE, example, binding)])
    for label, scale in _SCALES.items():
        yield variations(label, binding, scale)
    for symbol in binding:
        yield (
            sample
            for sizes in _other_sizes(program, symbol, binding)
            for sample in variations(f"inputs with {symbol}={sizes[symbol]}", sizes, 1.0)
        )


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


def _other_sizes(program: Program, symbol: sympy.Symbol, binding: Binding) -> Iterator[Binding]:
    """Bindings with another size for one symbol, inside its range and the program's guards."""
    environment = fake_mode(program).shape_env
    assert environment is not None
    declared = program.exported.range_constraints if program.exported else {}
    limits = declared.get(symbol) or environment.var_to_range[symbol]
    size = binding[symbol]
    steps = (1, -1, 2, -2, 3, -3, 4, -4, 8, -8, 16, -16, 32, -32, size, -size // 2)
    for other in dict.fromkeys(size + step for step in steps):
        sizes = {**binding, symbol: other}
        guards = (guard.expr.xreplace(sizes) for guard in environment.guards)
        if max(limits.lower, 1) <= other <= limits.upper and sympy.false not in guards:
            yield sizes


def make_up(fake: Any, generator: torch.Generator) -> Any:
    if isinstance(fake, torch.SymInt):
        return example_size(fake)
    if not isinstance(fake, torch.Tensor):
        return fake
    blank = torch.zeros([example_size(size) for size in fake.shape], dtype=fake.dtype)
    if fake.dtype.is_floating_point or fake.dtype in _CODES:
        blank = _draw(blank, blank.shape, 1.0, generator)
    return _laid_out(blank, dim_order(fake))


def _vary(
    example: Any, fake: Any, sizes: Binding, scale: float, draw_integers: bool, rng: torch.Generator
) -> Any:
    if isinstance(fake, torch.SymInt):
        return evaluate(fake, sizes)
    if not isinstance(example, torch.Tensor) or not example.numel():
        return example
    shape = [
        evaluate(size, sizes) or old for size, old in zip(fake.shape, example.shape, strict=True)
    ]
    example = example.detach()
    if example.is_floating_point() or draw_integers:
        varied = _draw(example, shape, scale, rng)
    else:
        varied = example.flatten()[torch.arange(torch.Size(shape).numel()) % example.numel()]
    return _laid_out(varied.reshape(shape), dim_order(example))


def _draw(
    example: torch.Tensor, shape: Sequence[int], scale: float, generator: torch.Generator
) -> torch.Tensor:
    """New values of the kind that the example holds: indices in range, masks still masks."""
    dtype = example.dtype
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.7
    if dtype.is_complex:
        return scale * torch.randn(shape, generator=generator, dtype=dtype)
    if not dtype.is_floating_point:
        low, high = (int(example.min()), int(example.max())) if example.numel() else (0, 0)
        if low == high:
            limits = torch.iinfo(dtype)
            low, high = (limits.min, limits.max) if dtype in _CODES else (min(low, 0), max(high, 1))
        return torch.randint(low, high + 1, shape, generator=generator).to(dtype)
    if _is_mask(example):
        return example.flatten()[torch.randint(example.numel(), shape, generator=generator)]
    spread = float(example.double().nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num()) or 1.0
    drawn = torch.randn(shape, generator=generator) * spread * scale
    # Positive data may feed a logarithm. The large variation has both signs regardless.
    positive = scale <= 1 and bool((example >= 0).all()) and bool(example.any())
    return (drawn.abs() if positive else drawn).to(dtype)


def _is_mask(example: torch.Tensor) -> bool:
    """Zeros, and one other value: 1 for a mask that multiplies, a huge one for one that adds."""
    others = example[example != 0]
    if not 0 < others.numel() < example.numel() or not bool((others == others[0]).all()):
        return False
    return bool(others[0] == 1 or others[0] <= -1e4)


def _laid_out(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return torch.empty_permuted(tensor.shape, tuple(order), dtype=tensor.dtype).copy_(tensor)


def _in_order_of(item: Any, fake: Any) -> Any:
    if not isinstance(item, torch.Tensor) or dim_order(item) == dim_order(fake):
        return item
    return _laid_out(item.detach(), dim_order(fake))
