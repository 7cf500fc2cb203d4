"""``xnnpack.plain_softmax``"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.builtin.xnnpack.passes.floats import is_live_float
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    is_tensor,
    only_user,
    op_name,
    operand,
    same_shape,
    shape,
    users,
    value,
)

_GUARD = ("eq", "logical_not", "any", "logical_not", "where")


@dataclass(frozen=True)
class Attention:
    """``result`` is the softmax of ``scores`` under ``mask``, or zero in a row that is all hidden.

    The mask is added if it is of floats. If of booleans, it shows a score where it is true.
    """

    scores: Node
    mask: Node | None
    result: Node


class PlainSoftmax(Rewrite[list[Attention]]):
    """Attention searches all its scores on the CPU for rows that are hidden. The mask tells that.

        where(all(s + mask == -inf), 0, softmax(s + mask))
            ->  softmax(s + mask with those rows cleared) * any(mask != -inf)

    Layers that share a mask share that work. A constant mask that hides no whole row needs none.
    """

    anchors = ("softmax",)
    verb = "unguarded"

    def match(self, node: Node, program: Program) -> list[Attention] | None:
        if (first := _attention(node, program)) is None or first.mask is None:
            return [first] if first else None
        later = (_attention(own, program) for own in program.find(self.anchors) if own > node)
        return [first, *(own for own in later if own and own.mask is first.mask)]

    def replace(self, found: list[Attention], edit: Editor) -> None:
        mask, shown = _prepared(found[0].mask, edit)
        for attention in found:
            weights = edit.before(attention.result).emit(_weights, attention.scores, mask, shown)
            edit.replace(attention.result, weights)


def _weights(scores: Tensor, mask: Tensor | None, shown: Tensor | None) -> Tensor:
    weights = (scores if mask is None else scores + mask).softmax(-1)
    return weights if shown is None else weights * shown


def _prepared(mask: Node | None, edit: Editor) -> tuple[Node | None, Node | None]:
    """What to add to the scores, and what to multiply the weights by. None changes nothing."""
    if mask is None:
        return None, None
    if (known := edit.program.constant(mask)) is None:
        return edit.emit(_cleared, mask)
    added, shown = _cleared(known)
    return (
        edit.emit(_cleared, mask)[0] if added.any() else None,
        None if shown.all() else edit.constant(shown, "shown", ()),
    )


def _cleared(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The CPU's kernels are slow, so they only search. XNNPACK does the arithmetic."""
    is_boolean = mask.dtype == torch.bool
    shown = (mask if is_boolean else mask != -math.inf).any(-1, keepdim=True).float()
    one = torch.tensor(1.0)
    if is_boolean:
        return one - one / (mask.float() + (one - shown)), shown
    return mask.maximum(one - one / (one - shown)), shown


def _attention(softmax: Node, program: Program) -> Attention | None:
    masked = operand(softmax)
    if not is_live_float(softmax, program) or not (result := _guarded(softmax)):
        return None
    if _is_product(masked):
        return Attention(masked, None, result)
    args = arguments(masked)
    if op_name(masked) != "add" or args["alpha"] != 1 or not is_tensor(args["other"]):
        return None
    scores, mask = args["input"], args["other"]
    is_whole = _is_product(scores) and same_shape(shape(scores), shape(masked))
    is_added = value(mask).dtype == torch.float32 and shape(mask)
    return Attention(scores, _narrowest(mask, program), result) if is_whole and is_added else None


def _guarded(softmax: Node) -> Node | None:
    """The end of what ``_safe_softmax`` decomposes to."""
    last = (-1, len(shape(softmax)) - 1)
    for start in users(operand(softmax)):
        steps = [start]
        while len(steps) < len(_GUARD) and (user := only_user(steps[-1])):
            steps.append(user)
        if tuple(map(op_name, steps)) == _GUARD:
            test, _, search, is_hidden, choice = steps
            condition, zeros, otherwise = choice.args
            is_guard = (
                test.args[1] == -math.inf
                and arguments(softmax)["dim"] in last
                and arguments(search).get("dim") in last
                and arguments(search)["keepdim"]
                and (condition, otherwise) == (is_hidden, softmax)
                and isinstance(zeros, Node)
                and (op_name(zeros), zeros.args) == ("full_like", (softmax, 0))
            )
            return choice if is_guard else None
    return None


def _is_product(scores: Node) -> bool:
    """Finite queries and keys give no score of -inf."""
    return op_name(operand(scores) if op_name(scores) == "view" else scores) == "bmm"


def _narrowest(mask: Node, program: Program) -> Node:
    """The smallest tensor that broadcasts to the same mask."""

    def is_all(node: Node, number: float) -> bool:
        known = program.constant(node)
        return known is not None and bool((known == number).all())

    name, sources = op_name(mask), [n for n in mask.args if isinstance(n, Node)]
    if (
        name == "where"
        and shape(sources[0])
        and is_all(sources[1], 0)
        and is_all(sources[2], -math.inf)
    ):
        return _narrowest(sources[0], program)
    if name == "expand" and shape(sources[0]):
        return _narrowest(sources[0], program)
    if name in ("bitwise_and", "logical_and") and len(sources) == 2:
        for one, other in (sources, sources[::-1]):
            if value(other).dtype == value(mask).dtype and shape(other) and is_all(one, True):
                return _narrowest(other, program)
    return mask
