"""How far a result may move: not at all, by rounding, or by one step of a quantized value."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine import aliasing
from et_passkit.engine.comparison import literals
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import MOVEMENTS, arguments, is_tensor, op_name, operand, shape
from et_passkit.engine.program import Program
from et_passkit.engine.quantization import grid
from et_passkit.verification.interpreter import Hook

_ULPS = {torch.float16: 4, torch.bfloat16: 2}
_ULPS_OF_WIDE_FLOATS = 64
_NOISE_ULPS = {torch.float16: 1, torch.bfloat16: 1}
_NOISE_ULPS_OF_WIDE_FLOATS = 8


@dataclass(frozen=True)
class Excess:
    """The worst of the elements that moved further than they may."""

    error: float
    allowed: float
    count: int
    total: int

    def __str__(self) -> str:
        return (
            f"by up to {self.error:.3g} (allowed {self.allowed:.3g}) "
            f"in {self.count} of {self.total} values"
        )


def distance(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """Elementwise error. Equal infinities and NaNs are 0 apart, unequal ones infinitely far."""
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    wide = torch.complex128 if expected.is_complex() else torch.float64
    error = (expected.to(wide) - actual.to(wide)).abs().nan_to_num(torch.inf, torch.inf)
    if not (expected.is_floating_point() or expected.is_complex()):
        error = error.clamp(min=1)  # Large integers may differ and yet be the same double.
    return error.masked_fill(same, 0)


def excess(expected: torch.Tensor, actual: torch.Tensor, allowed: Any) -> Excess | None:
    if torch.equal(expected, actual):
        return None
    error = distance(expected, actual)
    allowed = torch.as_tensor(allowed, dtype=torch.float64).expand_as(error)
    beyond = error > allowed
    if not beyond.any():
        return None
    worst = error[beyond].argmax()
    counts = int(beyond.sum()), beyond.numel()
    return Excess(float(error[beyond][worst]), float(allowed[beyond][worst]), *counts)


def rounding_allowance(expected: torch.Tensor, node: Node | None) -> Any:
    """A few units in the last place of each value and of the tensor's typical size."""
    step = _quantization_step(node)
    if not (expected.is_floating_point() or expected.is_complex()):
        return step
    ulps = _ULPS.get(expected.dtype, _ULPS_OF_WIDE_FLOATS) * torch.finfo(expected.dtype).eps
    size = expected.abs().double().nan_to_num(0, 0, 0)
    return step + ulps * (size + _typical(expected))


def _quantization_step(node: Node | None) -> float:
    while node is not None and op_name(node) in MOVEMENTS and is_tensor(node.args[0]):
        node = operand(node)
    found = grid(node) if node is not None and node.op == "call_function" else None
    if node is None or found is None:
        return 0.0
    return found.scale if op_name(node) == "dequantize" else 1.0


def _typical(tensor: torch.Tensor) -> float:
    size = tensor.detach().abs().double().nan_to_num(0, 0, 0)
    # The median keeps a mask's huge fill value from excusing everything else.
    nonzero = size[size > 0]
    if not nonzero.numel():
        return 0.0
    return min(float(size.square().mean().sqrt()), 16 * float(nonzero.median()))


def rounding_noises(changed: Collection[Node]) -> list[Hook]:
    """Hooks that move some nodes, and those after them, as another order of operations might.

    Errors may be independent, or shared by a channel or a tensor, as that of a rounded bias is.
    Each pattern comes with both signs, so a value near a threshold crosses it in one of them.
    """
    reached, pending = set(changed), list(changed)
    while pending:
        later = pending.pop().users.keys() - reached
        reached |= later
        pending += later
    nodes = set(filter(rounds, reached))
    return [_noise(nodes, varies, sign) for varies in (range(16), [1], []) for sign in (1, -1)]


def _noise(nodes: Collection[Node], varies: Collection[int], sign: int) -> Hook:
    generator = torch.Generator().manual_seed(0)

    def hook(node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
        if node not in nodes:
            return result
        floats = [t for t in pytree.tree_leaves(result) if isinstance(t, torch.Tensor)]
        for tensor in filter(torch.is_floating_point, floats):
            size = _typical(tensor)
            if op_name(node) in ("sum", "mean", "cumsum"):  # These cancel, and keep the error.
                size = max(size, _typical(operands[arguments(node)["input"]]))
            ulps = _NOISE_ULPS.get(tensor.dtype, _NOISE_ULPS_OF_WIDE_FLOATS)
            pattern = [n if axis in varies else 1 for axis, n in enumerate(tensor.shape)]
            signs = torch.randint(2, pattern, generator=generator) * 2 - 1
            noise = sign * signs * ulps * torch.finfo(tensor.dtype).eps * (tensor.abs() + size)
            tensor.add_(noise.nan_to_num(0, 0, 0).to(tensor.dtype))
        return result

    return hook


def rounds(node: Node) -> bool:
    """Whether a node computes floats of its own, which a rewrite may round differently."""
    exact = MOVEMENTS | {"dequantize", "cond"}
    shares = aliasing.viewed(node) and not aliasing.written(node)
    return node.op == "call_function" and op_name(node) not in exact and not shares


def same_arithmetic(before: Program, after: Program) -> bool:
    """Whether two programs do the same sums on the same weights, and only move data otherwise."""
    return _skeleton(before) == _skeleton(after)


def _skeleton(program: Program) -> set[int]:
    """A hash of each calculation, blind to the data movement between calculations."""
    origins: dict[Node, frozenset[int]] = {}
    calculations = set()
    inputs = {node: position for position, node in enumerate(program.user_inputs())}
    for node in program.nodes():
        name = op_name(node)
        if name in MOVEMENTS or name in ("quantize", "dequantize"):
            sources = (
                origins[n] for n in node.all_input_nodes if is_tensor(n) or name == "getitem"
            )
            origins[node] = frozenset().union(*sources)
            if name not in MOVEMENTS:
                calculations.add(hash((grid(node), origins[node])))
            continue
        if node.op == "call_function":
            described = literals(node, lambda n: (sorted(origins[n]), is_tensor(n) and shape(n)))
            identity = hash((node.target, described))
            if is_tensor(node) or any(map(is_tensor, node.users)):
                calculations.add(identity)
        elif program.state_name(node) is not None and is_tensor(node):
            identity = id(program.stored(node))
        else:
            identity = inputs.get(node, -1)
        origins[node] = frozenset({identity})
    return calculations
