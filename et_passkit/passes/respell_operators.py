"""``core.respell_operators``"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import (
    Editor,
    Program,
    arguments,
    float_weight,
    is_static,
    is_tensor,
    op_name,
    require,
    shape,
    value,
)
from et_passkit.engine.aliasing import is_only_for, written
from et_passkit.engine.ops import spelling
from et_passkit.passes.legalising import Legalising

Spelling = Callable[..., Tensor]
Arguments = dict[str, Any]
Speller = Callable[[Arguments, Program], Spelling | None]
_SOFTPLUS_IS_LINEAR = 20  # From here on, to the last bit of a float32.


def _log(base: int) -> Speller:
    return lambda args, program: lambda input: input.log() * (1 / math.log(base))


def _log_sigmoid(args: Arguments, program: Program) -> Spelling:
    return lambda input: functional.softplus(input * -1.0) * -1.0


def _softplus(args: Arguments, program: Program) -> Spelling | None:
    def smooth(input: Tensor, *_: Any) -> Tensor:
        return input.relu() + (input.abs() * -1.0).exp().log1p()

    return smooth if args["beta"] == 1 and args["threshold"] >= _SOFTPLUS_IS_LINEAR else None


def _mish(args: Arguments, program: Program) -> Spelling:
    return lambda input: input * functional.softplus(input).tanh()


def _clamp(args: Arguments, program: Program) -> Spelling:
    sides = list(args)[1:]
    return lambda input, *limits: input.clamp(**dict(zip(sides, limits, strict=True)))


def _like_another(reshape: Callable[[Tensor, Any], Tensor]) -> Speller:
    return lambda args, program: lambda input, other: reshape(input, other.shape)


def _narrow(args: Arguments, program: Program) -> Spelling | None:
    def sliced(input: Tensor, dim: int, start: int, length: int) -> Tensor:
        end = None if start < 0 and start + length == 0 else start + length
        return torch.ops.aten.slice(input, dim % input.dim(), start, end)

    return sliced if all(isinstance(args[key], int) for key in ("start", "length")) else None


def _of_two(choose: Spelling) -> Speller:
    return lambda args, program: choose if "other" in args else None


def _addcmul(args: Arguments, program: Program) -> Spelling:
    def added(input: Tensor, first: Tensor, second: Tensor, factor: float) -> Tensor:
        return input + (first if factor == 1 else first * factor) * second

    return added


def _threshold(args: Arguments, program: Program) -> Spelling:
    if args["threshold"] != args["value"]:
        return lambda input, threshold, value: input.masked_fill(input <= threshold, value)
    return lambda input, threshold, value: input.clamp(min=threshold) if value else input.relu()


def _square(args: Arguments, program: Program) -> Spelling:
    return lambda input: input**2


def _trunc(args: Arguments, program: Program) -> Spelling:
    return lambda input: input.relu().floor() + input.clamp(max=0).ceil()


def _round(args: Arguments, program: Program) -> Spelling | None:
    def rounded(input: Tensor, decimals: int) -> Tensor:
        unit = 10.0 ** abs(decimals)
        return (input * unit).round() / unit if decimals >= 0 else (input / unit).round() * unit

    return rounded if "decimals" in args else None


def _stack(args: Arguments, program: Program) -> Spelling:
    return lambda tensors, dim: torch.cat([part.unsqueeze(dim) for part in tensors], dim)


def _bitwise_not(args: Arguments, program: Program) -> Spelling | None:
    return torch.logical_not if value(args["input"]).dtype == torch.bool else None


def _addmm(args: Arguments, program: Program) -> Spelling | None:
    """transformers' GPT-2 writes its linear layers so."""
    if args["alpha"] != 1 or args["beta"] != 1 or shape(args["input"]) != shape(args["mat2"])[1:]:
        return None
    weight = float_weight(args["mat2"], program).T.contiguous()
    return lambda input, mat1, *_: functional.linear(mat1, weight, input)


def _repeat_interleave(args: Arguments, program: Program) -> Spelling | None:
    """As grouped-query attention repeats its keys. The rank stays that of the input."""
    sizes, repeats = shape(args["input"]), args["repeats"]
    if not (isinstance(repeats, int) and repeats and is_static(*sizes)) or args["dim"] is None:
        return None
    axis = args["dim"] % len(sizes)
    merged = [*sizes[:axis], sizes[axis] * repeats, *sizes[axis + 1 :]]

    def repeated(input: Tensor, *_: Any) -> Tensor:
        rows = input.reshape(1, math.prod(sizes[: axis + 1]), 1, -1)
        return torch.cat([rows] * repeats, 2).reshape(merged)

    return repeated


def _relu6(args: Arguments, program: Program) -> Spelling:
    return lambda input: functional.hardtanh(input, 0.0, 6.0)


def _prelu(args: Arguments, program: Program) -> Spelling:
    rank = len(shape(args["input"]))
    slopes = -float_weight(args["weight"], program).view([-1, *[1] * (rank - 2)] * (rank > 1))
    return lambda input, weight: input.relu() + (input * -1.0).relu() * slopes


_SPELLINGS: dict[str, Speller] = {
    "log2": _log(2),
    "log10": _log(10),
    "log_sigmoid": _log_sigmoid,
    "softplus": _softplus,
    "mish": _mish,
    **dict.fromkeys(("clamp_min", "clamp_max", "clip"), _clamp),
    "expand_as": _like_another(Tensor.expand),
    "reshape_as": _like_another(Tensor.reshape),
    "narrow": _narrow,
    "mT": lambda args, program: lambda input: input.transpose(-2, -1),
    **dict.fromkeys(("swapaxes", "swapdims"), lambda args, program: Tensor.transpose),
    "max": _of_two(torch.maximum),
    "min": _of_two(torch.minimum),
    "addcmul": _addcmul,
    "threshold": _threshold,
    "square": _square,
    "trunc": _trunc,
    "round": _round,
    "stack": _stack,
    "addmm": _addmm,
    "bitwise_not": _bitwise_not,
    "prelu": _prelu,
    "relu6": _relu6,
    "repeat_interleave": _repeat_interleave,
}
# The engine reads these as another operator. A quantizer does not.
_SYNONYMS = {"clip": "clamp", "swapaxes": "transpose", "swapdims": "transpose"}


class RespellOperators(Legalising[tuple[Node, Spelling]]):
    """Single operators that a backend lacks, in terms of others that it has.

    log2(x)             ->  log(x) / log(2), and likewise log10
    log_sigmoid(x)      ->  -softplus(-x)
    softplus(x)         ->  relu(x) + log1p(exp(-abs(x)))
    mish(x)             ->  x * tanh(softplus(x))
    clamp_min(x, t)     ->  clamp(x, min=t), and likewise clamp_max and clip
    expand_as(x, y)     ->  expand(x, y.shape), and likewise reshape_as
    narrow, mT, swapaxes, max(x, y), addcmul  ->  slice, transpose, maximum, a product and a sum
    threshold(x, t, t)  ->  clamp(x, min=t)
    threshold(x, t, v)  ->  masked_fill(x, x <= t, v), which is ``jumping``
    square(x)           ->  x ** 2
    trunc(x)            ->  floor(relu(x)) + ceil(clamp(x, max=0))
    round(x, decimals)  ->  round(x * 10 ** decimals) / 10 ** decimals
    stack(xs)           ->  cat([unsqueeze(x) for x in xs])
    addmm(bias, x, w)   ->  linear(x, w transposed, bias)
    prelu(x, w)         ->  relu(x) + relu(-x) * -w
    relu6(x)            ->  hardtanh(x, 0, 6)
    repeat_interleave   ->  a cat of the rows with themselves, reshaped
    ~booleans           ->  logical_not(booleans)

    Traits:
        log2, log10, log_sigmoid, softplus, mish, clamp_min, clamp_max, clip: It is that operator.
        expand_as, reshape_as, narrow, mt, swapaxes, swapdims, max, min, addcmul: Likewise.
        threshold, square, trunc, round, stack, addmm, bitwise_not, relu6, prelu: Likewise.
        repeat_interleave: Likewise.
        jumping: A threshold differs from the value that it gives.
        4d: The result has rank 4.
    """

    anchors = tuple({_SYNONYMS.get(name, name): None for name in _SPELLINGS})
    verb = "respelled"

    def match(self, node: Node, program: Program) -> tuple[Node, Spelling] | None:
        name = spelling(node) if spelling(node) in _SYNONYMS else op_name(node)
        is_number = name == "bitwise_not" or (is_tensor(node) and value(node).is_floating_point())
        args = arguments(node)
        has = {name.lower(): True, "jumping": args.get("threshold") != args.get("value")}
        has["4d"] = is_tensor(node) and len(shape(node)) == 4
        if not (name in _SPELLINGS and is_number and self.is_wanted(has)):
            return None
        respelled = _SPELLINGS[name](args, program)
        if respelled is None:
            return None
        is_private = all(is_only_for(target, node) for target in written(node))
        require(not written(node) or (name == "relu6" and is_private), "it works in place")
        return node, respelled

    def replace(self, match: tuple[Node, Spelling], edit: Editor) -> None:
        node, respelled = match
        edit.substitute(node, edit.emit(respelled, *arguments(node).values()), [node])
