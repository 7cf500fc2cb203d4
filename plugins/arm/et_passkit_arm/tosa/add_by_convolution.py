"""``arm.add_by_convolution``"""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from executorch.backends.arm._passes.quant_args import QuantArgs
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    is_static,
    only_user,
    op_name,
    operand,
    require,
    shape,
    value,
)
from et_passkit_arm.limits import BRICK_DEPTH, MAX_SIDE
from et_passkit_arm.tosa import nodes

_LARGEST_WEIGHT, _LARGEST_DIFFERENCE = 127, 255
_MOST_ERROR = 0.125  # In steps of the result, before it is rounded, for any two codes.
_FEWEST_VALUES = 2048  # Below this, reading the convolution's scales from flash takes the gain.
_CODES = QuantArgs(1.0, 0, -128, 127, torch.int8)


@dataclass(frozen=True)
class Term:
    codes: Node
    factor: float
    zero_point: int

    @property
    def needs_copy(self) -> bool:
        """Vela lets a layer write into a concatenation only if nothing else reads its result."""
        return len(self.codes.users) > 1 or op_name(self.codes) not in (
            "tosa.RESCALE",
            "tosa.CLAMP",
        )


@dataclass(frozen=True)
class Sum:
    """``result`` narrows the sum to int8. The terms' factors lead straight to its steps."""

    terms: tuple[Term, ...]
    result: Node

    @property
    def weights(self) -> tuple[int, ...]:
        """The whole numbers that are nearest to the factors' ratio."""
        small, large = sorted(term.factor for term in self.terms)
        ratio = Fraction(small / large).limit_denominator(_LARGEST_WEIGHT)
        return tuple(
            ratio.denominator if t.factor == large else ratio.numerator for t in self.terms
        )

    @property
    def scale(self) -> float:
        return sum(term.factor for term in self.terms) / sum(self.weights)

    @property
    def error(self) -> float:
        pairs = zip(self.terms, self.weights, strict=True)
        return _LARGEST_DIFFERENCE * sum(abs(t.factor - weight * self.scale) for t, weight in pairs)


class AddByConvolution(Rewrite[Sum]):
    """The U55 and U65 write a sum of two tensors three times slower than a convolution's result.

        a * p + b * q  ->  depthwise_conv(a and b as alternate columns, [p, q], stride=2)

    The ratio of the two scales becomes one of two int8 weights, so a code may move by one step.
    """

    anchors = ("tosa.ADD",)
    verb = "made a convolution"

    def match(self, node: Node, program: Program) -> Sum | None:
        result, widened = only_user(node), [operand(node, k) for k in (0, 1)]
        if (
            len(shape(node)) != 4
            or result is None
            or not _rescales(result, torch.int32, torch.int8)
        ):
            return None
        if not all(_rescales(x, torch.int8, torch.int32) and len(x.users) == 1 for x in widened):
            return None
        if not is_static(*shape(node)) or any(shape(x) != shape(node) for x in widened):
            return None
        batch, _, width, channels = shape(node)
        is_large = value(node).numel() >= _FEWEST_VALUES and channels >= BRICK_DEPTH
        if batch > 1 or not is_large or 2 * width > MAX_SIDE or program.in_branch(node):
            return None
        settings: list[Any] = [x.args for x in (result, *widened)]
        narrowing = settings[0][2][0]
        terms = tuple(Term(args[0], args[2][0] * narrowing, args[3]) for args in settings[1:])
        return None if all(term.needs_copy for term in terms) else Sum(terms, result)

    def check(self, found: Sum, program: Program) -> None:
        require(found.error <= _MOST_ERROR, "no two int8 weights are in the ratio of its scales")

    def replace(self, found: Sum, edit: Editor) -> None:
        batch, height, width, channels = shape(found.result)
        parts = [_copied(edit, t.codes) if t.needs_copy else t.codes for t in found.terms]
        joined = nodes.call(edit, "CONCAT", parts, axis=3)
        columns = nodes.reshaped(edit, joined, (batch, height, 2 * width, channels))
        offset = sum(w * t.zero_point for w, t in zip(found.weights, found.terms, strict=True))
        sums = _weighted(edit, columns, found.weights, -offset)
        edit.replace(
            found.result, nodes.call_again(edit, found.result, {0: sums, 2: [found.scale]})
        )


def _rescales(node: Node, source: torch.dtype, target: torch.dtype) -> bool:
    """With one scale for all channels, between signed types."""
    if op_name(node) != "tosa.RESCALE" or any(node.kwargs.values()):
        return False
    scales: Any = node.args[2]
    return len(scales) == 1 and (value(operand(node)).dtype, value(node).dtype) == (source, target)


def _copied(edit: Editor, codes: Node) -> Node:
    """A convolution copies twice as fast as the pool that Vela would use."""
    return nodes.call(edit, "RESCALE", _weighted(edit, codes, (1,), 0), torch.int8, [1.0], 0, 0)


def _weighted(edit: Editor, codes: Node, weights: tuple[int, ...], bias: int) -> Node:
    """The weighted sum of each run of as many columns as there are weights."""
    channels, taps = shape(codes)[3], len(weights)
    kernel = torch.tensor(weights, dtype=torch.int8).view(1, taps, 1, 1).expand(-1, -1, channels, 1)
    sums = nodes.call(
        *(edit, "DEPTHWISE_CONV2D", codes),
        edit.constant(kernel, "weight", sources=()),
        edit.constant(torch.full((channels,), bias, dtype=torch.int32), "bias", sources=()),
        *([1, taps], [0, 0, 0, 0], [1, 1]),
    )
    edit.annotate(sums, "input_qparams", {0: _CODES, 1: _CODES})
    return sums
