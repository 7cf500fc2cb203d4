"""What the backend's own recomposer takes for an RMS norm, and whether it is right.

It looks for ``mul(weight, ... mul(_, rsqrt(add(mean(pow or mul)))))``, with any three operators
in the gap. It checks no exponent and no operand, and drops whatever was in the gap.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import Node

from et_passkit.engine import (
    Program,
    arguments,
    is_tensor,
    op_name,
    operand,
    reduced_axes,
    same_shape,
    shape,
    users,
    value,
)
from et_passkit_qualcomm.passes.formulas import scalar

_GAP = 3  # How many operators the backend's RecomposeRmsNorm skips on its way to the weight.
# Gone by the time that the recomposer looks, so they use up none of the gap.
_COPIES = ("clone", "alias", "dropout", "quantize", "dequantize")
_MAY_VANISH = (*_COPIES, "to", "type_as", "view", "flatten", "expand", "repeat")


@dataclass(frozen=True)
class BackendMatch:
    """The nodes that the backend would replace with ``rms_norm(x, weight)``."""

    mean: Node
    add: Node
    rsqrt: Node
    scaled: Node
    weighted: Node
    weight: Node

    def fault(self, program: Program) -> str | None:
        """Why that would be wrong, or None."""
        power = _origin(operand(self.mean))
        x, sum_ = _origin(operand(power)), arguments(self.add)
        if not _is_square(power, program):
            return "the mean is not of squares"
        if scalar(sum_["other"], program) is None or sum_.get("alpha", 1) != 1:
            return "what is added to the mean is not a number"
        if _factors(self.scaled) != {x, self.rsqrt}:
            return "another tensor is scaled than was measured"
        if _factors(self.weighted) != {self.scaled, _origin(self.weight)}:
            return "operators lie between the norm and its weight"
        return None if program.is_constant(self.weight) else "the weight is not a constant"


def backend_matches(mean: Node, program: Program) -> Iterator[BackendMatch]:
    """Each way in which the backend could use a mean."""
    args, sizes = arguments(mean), shape(operand(mean))
    if op_name(mean) != "mean" or reduced_axes(mean) != [len(sizes) - 1]:
        return
    if not (args.get("keepdim") or len(sizes) == 1):
        return
    if op_name(_origin(operand(mean))) not in ("pow", "square", "mul"):
        return
    for add in _next(mean, "add"):
        for rsqrt in _next(add, "rsqrt"):
            for scaled in _next(rsqrt, "mul"):
                for weighted, weight in _weightings(scaled, sizes[-1:], _GAP, set()):
                    yield BackendMatch(mean, add, rsqrt, scaled, weighted, weight)


def _weightings(
    node: Node, width: tuple[int, ...], gap: int, seen: set[tuple[Node, int]]
) -> Iterator[tuple[Node, Node]]:
    """The first products with a weight of that width downstream, and those weights."""
    for user in users(node):
        if (user, gap) in seen:
            continue
        seen.add((user, gap))
        factors = user.all_input_nodes if op_name(user) == "mul" else []
        weights = [n for n in factors if _is_stored(n) and same_shape(shape(n), width)]
        if weights:
            yield user, weights[-1]
        elif op_name(user) in _MAY_VANISH:
            yield from _weightings(user, width, gap, seen)
        elif gap:
            yield from _weightings(user, width, gap - 1, seen)


def _is_stored(node: Node) -> bool:
    stored = op_name(node) == "dequantize" or _origin(node).op in ("placeholder", "get_attr")
    return stored and is_tensor(node)


def _is_square(power: Node, program: Program) -> bool:
    if op_name(power) == "pow":
        return math.isclose(scalar(arguments(power)["exponent"], program) or 0, 2, rel_tol=1e-6)
    return len(_factors(power)) == 1


def _factors(product: Node) -> set[object]:
    return {_origin(item) if isinstance(item, Node) else item for item in product.args}


def _next(node: Node, name: str) -> Iterator[Node]:
    for user in users(node):
        if op_name(user) == name:
            yield user
        elif _is_copy(user):
            yield from _next(user, name)


def _origin(node: Node) -> Node:
    while _is_copy(node):
        node = operand(node)
    return node


def _is_copy(node: Node) -> bool:
    if op_name(node) in ("to", "type_as"):  # HTP computes every float type alike.
        return value(node).is_floating_point() and value(operand(node)).is_floating_point()
    return op_name(node) in _COPIES and not arguments(node).get("train")
