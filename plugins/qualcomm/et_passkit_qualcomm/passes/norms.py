"""Recognise layer norm and RMS norm in arithmetic, starting from their second moment."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import sympy
import torch
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Refusal,
    arguments,
    is_static,
    is_tensor,
    nodes_between,
    op_name,
    operand,
    reduced_axes,
    require,
    same_shape,
    shape,
    users,
)
from et_passkit_qualcomm.passes import formulas
from et_passkit_qualcomm.passes.formulas import Formulas

MOMENTS = ("mean", "sum", "var")
X, MEAN = sympy.symbols("x mean", real=True)
SPREAD = sympy.Symbol("spread", positive=True)


@dataclass(frozen=True)
class Norm:
    """``result = (x - mean) / sqrt(moment + eps) * weight + bias`` along one axis.

    An RMS norm has no mean. Weight and bias are vectors, or None where they do nothing.
    """

    x: Node
    result: Node
    axis: int
    eps: float
    weight: torch.Tensor | None
    bias: torch.Tensor | None

    def require_replaceable(self, program: Program) -> None:
        require(len(shape(self.x)) <= 4, "HTP normalises tensors up to rank 4")
        formulas.require_replaceable(self.x, self.result, program)

    def replace(self, edit: Editor, new: Node) -> None:
        edit.substitute(self.result, new, nodes_between(self.x, self.result, edit.program))


def layer_norm_at(moment: Node, program: Program) -> Norm | None:
    """The layer norm whose variance a node is."""
    if (axis := _axis(moment)) is None:
        return None
    if op_name(moment) == "var":
        args = arguments(moment)
        require(not args.get("unbiased") and args.get("correction", 0) == 0, "it is unbiased")
        return _norm(moment, operand(moment), _means(operand(moment), axis, moment), program)
    for x in _upstream(operand(moment), depth=2):
        means = _means(x, axis, moment)
        if means and _equal(
            Formulas(program, {x: X, **means}).of(operand(moment)), (X - MEAN) ** 2
        ):
            return _norm(moment, x, means, program)
    return None


def rms_norm_at(moment: Node, program: Program) -> Norm | None:
    """The RMS norm whose mean square a node is."""
    if _axis(moment) is None or op_name(moment) == "var":
        return None
    for x in _upstream(operand(moment), depth=1):
        if _equal(Formulas(program, {x: X}).of(operand(moment)), X**2):
            return _norm(moment, x, None, program)
    return None


def _norm(moment: Node, x: Node, means: dict[Node, sympy.Expr] | None, program: Program) -> Norm:
    """The longest stretch of arithmetic after the moment that is a norm and nothing else."""
    axis = _axis(moment)
    assert axis is not None
    shifted, eps = _with_epsilon(moment, _count(moment), program)
    after = Formulas(program, {x: X, shifted: SPREAD, **(means or {})})
    centre = 0 if means is None else MEAN
    found = None
    for result, formula in after.downstream(shifted):
        if (slope := formula.diff(X)).has(X):
            continue
        weight = after.evaluate(sympy.expand(slope * sympy.sqrt(SPREAD)))
        bias = after.evaluate(sympy.expand(formula.subs(X, centre)))
        if weight is None or bias is None or not same_shape(shape(result), shape(x)):
            continue
        if not (_runs_along(weight, x, axis) and _runs_along(bias, x, axis) and weight.any()):
            continue
        if means is None and bias.any():
            continue
        if found and not set(users(found.result)) <= set(nodes_between(x, result, program)):
            continue
        size = shape(x)[axis]
        found = Norm(x, result, axis, eps, _vector(weight, size, 1), _vector(bias, size, 0))
    if found is None:
        raise Refusal("what follows does not divide the input by its square root")
    return found


def _with_epsilon(moment: Node, count: int, program: Program) -> tuple[Node, float]:
    for node, formula in Formulas(program, {moment: count * SPREAD}).downstream(moment):
        eps, rest = formula.as_coeff_Add()
        if eps > 0 and (rest / SPREAD).is_Rational and math.isclose(rest / SPREAD, 1, rel_tol=1e-7):
            return node, float(eps)
    raise Refusal("no epsilon is added to it before the square root")


def _axis(reduction: Node) -> int | None:
    """The one axis, of static size, that a node reduces and keeps."""
    args = arguments(reduction)
    if not args.get("keepdim") or len(args.get("dim") or ()) != 1 or args.get("dtype"):
        return None
    sizes = shape(operand(reduction))
    return reduced_axes(reduction)[0] if sizes and is_static(sizes[args["dim"][0]]) else None


def _count(reduction: Node) -> int:
    """How many times an average the result of a reduction is."""
    summed = op_name(reduction) == "sum"
    return int(shape(operand(reduction))[arguments(reduction)["dim"][0]]) if summed else 1


def _means(x: Node, axis: int, moment: Node) -> dict[Node, sympy.Expr]:
    averages = (n for n in users(x) if op_name(n) in ("mean", "sum") and n is not moment)
    return {node: _count(node) * MEAN for node in averages if _axis(node) == axis}


def _upstream(node: Node, depth: int) -> Iterator[Node]:
    for source in filter(is_tensor, node.all_input_nodes):
        yield from _upstream(source, depth - 1) if depth > 1 else [source]


def _equal(formula: sympy.Expr | None, wanted: sympy.Expr) -> bool:
    return formula is not None and sympy.expand(formula - wanted) == 0


def _runs_along(tensor: torch.Tensor, x: Node, axis: int) -> bool:
    from_last = len(shape(x)) - 1 - axis
    return all(size == 1 or at == from_last for at, size in enumerate(reversed(tensor.shape)))


def _vector(tensor: torch.Tensor, size: int, neutral: int) -> torch.Tensor | None:
    return None if (tensor == neutral).all() else tensor.flatten().expand(int(size)).clone()
