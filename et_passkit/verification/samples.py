"""The inputs on which programs are compared: the example, and new values of its kind."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from et_passkit.contracts.errors import PasskitError
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import value
from et_passkit.engine.program import Program, is_real
from et_passkit.engine.sizes import Binding, dim_order, evaluate, example_size, is_static

EXAMPLE = "the example"
CODES = (torch.int8, torch.uint8, torch.int16, torch.uint16)
"""The types that quantized values have, and that therefore may hold any value."""
# A few seconds for a small body. A loop that takes more on the example leaves a pass unchecked.
_ITERATIONS_OF_THE_EXAMPLE = 20_000
_KEPT_BY_A_MASK = 0.7  # Most, so that a row of a boolean mask is rarely hidden whole.
_ADDITIVE_MASK = -1e4  # The mildest fill that BERT-style models use for "minus infinity".


@dataclass(frozen=True)
class Sample:
    """One value for each user input, and the sizes that this gives the program's symbols.

    Attributes:
        injected: Layers whose result is overwritten with ``fill(result)``.
        is_finite: False if NaN and infinities were put in on purpose.
        left_out: As `Semantics.left_out`.
    """

    label: str
    values: tuple[Any, ...]
    binding: Binding
    loop_limit: int = _ITERATIONS_OF_THE_EXAMPLE
    injected: frozenset[Node] = frozenset()
    fill: Callable[[torch.Tensor], torch.Tensor] = torch.zeros_like
    is_finite: bool = True
    left_out: Mapping[Node, Node | None] = field(default_factory=dict)

    @property
    def is_example(self) -> bool:
        return self.label == EXAMPLE

    def inject(self, node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
        return result.copy_(self.fill(result)) if node in self.injected else result

    def as_declared_by(self, program: Program) -> Sample:
        """The same values, in the dim orders that a program's inputs have."""
        fakes = map(value, program.user_inputs())
        return replace(self, values=tuple(map(in_dim_order_of, self.values, fakes)))


def example_values(program: Program, given: Sequence[Any] | None) -> tuple[Any, ...]:
    """The caller's inputs, else the program's examples, else made-up ones; as a flat tuple."""
    expected = [value(node) for node in program.user_inputs()]
    if given is not None:
        flat = tuple(pytree.tree_leaves(given))
        if problem := input_mismatch(flat, expected):
            raise PasskitError(f"The inputs do not fit the program: {problem}.")
        return flat
    examples = program.exported.example_inputs if program.exported else None
    flat = tuple(pytree.tree_leaves(examples)) if examples else ()
    has_values = all(is_real(item) for item in flat if isinstance(item, torch.Tensor))
    if examples and has_values and not input_mismatch(flat, expected):
        return flat
    generator = torch.Generator().manual_seed(0)
    return tuple(synthesize(fake, generator) for fake in expected)


def input_mismatch(values: Sequence[Any], expected: Sequence[Any]) -> str | None:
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


def synthesize(fake: Any, generator: torch.Generator) -> Any:
    if isinstance(fake, torch.SymInt):
        return example_size(fake)
    if not isinstance(fake, torch.Tensor):
        return fake
    blank = torch.zeros([example_size(size) for size in fake.shape], dtype=fake.dtype)
    if fake.dtype.is_floating_point or fake.dtype in CODES:
        blank = _draw(blank, blank.shape, 1.0, generator)
    return laid_out(blank, dim_order(fake))


def vary(
    example: Any, fake: Any, sizes: Binding, scale: float, draw_integers: bool, rng: torch.Generator
) -> Any:
    """Another value for one input, at these sizes. Integers are drawn or repeated."""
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
        positions = torch.arange(torch.Size(shape).numel()) % example.numel()
        varied = widened(example).flatten()[positions].to(example.dtype)
    return laid_out(varied.reshape(shape), dim_order(example))


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """In a type that has all kernels. PyTorch cannot even compare uint16 or float8 values."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64)


def _draw(
    example: torch.Tensor, shape: Sequence[int], scale: float, generator: torch.Generator
) -> torch.Tensor:
    """New values of the kind that the example holds: indices in range, masks still masks."""
    dtype = example.dtype
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < _KEPT_BY_A_MASK
    if dtype.is_complex:
        return scale * torch.randn(shape, generator=generator, dtype=dtype)
    example = widened(example)
    if not dtype.is_floating_point:
        low, high = (int(example.min()), int(example.max())) if example.numel() else (0, 0)
        if low == high:
            limits = torch.iinfo(dtype)
            low, high = (limits.min, limits.max) if dtype in CODES else (min(low, 0), max(high, 1))
        end = min(high + 1, torch.iinfo(torch.int64).max)
        return torch.randint(low, end, shape, generator=generator).to(dtype)
    if _is_mask(example):
        positions = torch.randint(example.numel(), shape, generator=generator)
        return example.flatten()[positions].to(dtype)
    spread = float(example.nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num()) or 1.0
    drawn = torch.randn(shape, generator=generator) * spread * scale
    # Positive data may feed a logarithm. The large variation has both signs regardless.
    positive = scale <= 1 and bool((example >= 0).all()) and bool(example.any())
    return (drawn.abs() if positive else drawn).to(dtype)


def _is_mask(example: torch.Tensor) -> bool:
    """Zeros, and one other value: 1 for a mask that multiplies, a huge one for one that adds."""
    others = example[example != 0]
    if not 0 < others.numel() < example.numel() or not bool((others == others[0]).all()):
        return False
    return bool(others[0] == 1 or others[0] <= _ADDITIVE_MASK)


def laid_out(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return torch.empty_permuted(tensor.shape, tuple(order), dtype=tensor.dtype).copy_(tensor)


def stored_as(item: Any, fake: Any) -> Any:
    """A dense copy of a value, in the dim order of the fake that stands for it."""
    if not (isinstance(item, torch.Tensor) and isinstance(fake, torch.Tensor)):
        return item
    return laid_out(item.detach(), dim_order(fake))


def in_dim_order_of(item: Any, fake: Any) -> Any:
    if not isinstance(item, torch.Tensor) or dim_order(item) == dim_order(fake):
        return item
    return laid_out(item.detach(), dim_order(fake))
