"""``core.expand_norms``"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    arguments,
    is_tensor,
    only_user,
    op_name,
    operand,
    require,
    shape,
    value,
)
from et_passkit.passes.legalising import Legalising, require_plain_floats

_VECTOR_NORMS = ("linalg_vector_norm", "linalg_norm", "norm")


@dataclass(frozen=True)
class Expansion:
    function: Callable[..., Tensor]
    operands: list[Node | None]
    region: list[Node]


class ExpandNorms(Legalising[Expansion]):
    """Norms in the sums, products and one table that every NPU has.

    instance_norm(x)             ->  d * rsqrt(mean(d * d) + eps), where d = x - mean(x)
    rms_norm(x)                  ->  x * rsqrt(mean(x * x) + eps)
    x / clamp_min(norm(x), eps)  ->  x * rsqrt(clamp(sum(x * x), min=eps ** 2))

    Traits:
        instance_norm, rms_norm, normalize, cosine_similarity: It is that operator.
        tracked: An instance norm has running statistics.
        3d: It has three spatial axes.
        bare: It divides by ``x.norm(...)``, with no floor under that.
    """

    anchors = ("instance_norm", "rms_norm", "div", "cosine_similarity")
    verb = "expanded"

    def match(self, node: Node, program: Program) -> Expansion | None:
        kind = "normalize" if op_name(node) == "div" else op_name(node)
        divisor = arguments(node).get("other")
        has = {
            kind: True,
            "tracked": arguments(node).get("running_mean"),
            "3d": is_tensor(node) and len(shape(node)) == 5,
            "bare": isinstance(divisor, Node) and op_name(divisor) == "linalg_vector_norm",
        }
        found = _FINDERS[kind](node) if self.is_wanted(has) else None
        if found:
            require_plain_floats(operand(node), program)
            require(value(node).dtype == torch.float32, "its squares could overflow")
            is_changed = any(program.is_written(n, found.region[0]) for n in found.operands if n)
            require(not is_changed, "its input is changed in place")
        return found

    def replace(self, found: Expansion, edit: Editor) -> None:
        edit.substitute(found.region[-1], edit.emit(found.function, *found.operands), found.region)


def _instance_norm(node: Node) -> Expansion:
    args = arguments(node)
    statistics = [args["running_mean"], args["running_var"]]
    require(not (args["use_input_stats"] and any(statistics)), "it updates its statistics")

    def expanded(x: Tensor, *per_channel: Tensor | None) -> Tensor:
        pixels = list(range(2, x.dim()))
        weight, bias, mean, variance = (
            None if part is None else part.view(-1, *[1] * len(pixels)) for part in per_channel
        )
        centred = x - (x.mean(pixels, keepdim=True) if mean is None else mean)
        if variance is None:
            variance = (centred * centred).mean(pixels, keepdim=True)
        gain = (variance + args["eps"]).rsqrt()
        y = centred * (gain if weight is None else gain * weight)
        return y if bias is None else y + bias

    return Expansion(expanded, [args["input"], args["weight"], args["bias"], *statistics], [node])


def _rms_norm(node: Node) -> Expansion:
    args = arguments(node)
    dims = list(range(-len(args["normalized_shape"]), 0))
    eps = torch.finfo(torch.float32).eps if args["eps"] is None else args["eps"]

    def expanded(x: Tensor, weight: Tensor | None) -> Tensor:
        y = x * ((x * x).mean(dims, keepdim=True) + eps).rsqrt()
        return y if weight is None else y * weight

    return Expansion(expanded, [args["input"], args["weight"]], [node])


def _normalize(node: Node) -> Expansion | None:
    args, floor = arguments(node), 0.0
    x, region = args["input"], [args["other"], node]
    if args.get("rounding_mode") or not all(map(is_tensor, (x, region[0]))):
        return None
    if op_name(region[0]) in ("expand_as", "expand") and shape(region[0]) == shape(x):
        region.insert(0, operand(region[0]))
    if op_name(region[0]) in ("clamp_min", "clamp"):
        limits = arguments(region[0])
        floor = limits["min"]
        if not isinstance(floor, float | int) or floor < 0 or limits.get("max") is not None:
            return None
        region.insert(0, operand(region[0]))
    if op_name(region[0]) not in _VECTOR_NORMS or operand(region[0]) is not x:
        return None
    norm = arguments(region[0])
    order, dims = norm.get("ord", norm.get("p")), norm.get("dim")
    is_matrix_norm = op_name(region[0]) == "linalg_norm" and order is not None and dims and dims[1:]
    if order not in (2, None) or not dims or not norm["keepdim"] or is_matrix_norm:
        return None
    require(all(map(only_user, region[:-1])), "its norm is used elsewhere")
    return Expansion(functools.partial(_unit, dims=dims, floor=floor), [x], region)


def _cosine_similarity(node: Node) -> Expansion:
    args = arguments(node)
    require(shape(args["x1"]) == shape(args["x2"]), "it broadcasts")

    def expanded(first: Tensor, second: Tensor) -> Tensor:
        unit = functools.partial(_unit, dims=[args["dim"]], floor=args["eps"])
        return (unit(first) * unit(second)).sum([args["dim"]])

    return Expansion(expanded, [args["x1"], args["x2"]], [node])


def _unit(x: Tensor, dims: list[int], floor: float) -> Tensor:
    squares = (x * x).sum(dims, keepdim=True)
    return x * (squares.clamp(min=math.pow(floor, 2)) if floor else squares).rsqrt()


_FINDERS: dict[str, Callable[[Node], Expansion | None]] = {
    "instance_norm": _instance_norm,
    "rms_norm": _rms_norm,
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
}
