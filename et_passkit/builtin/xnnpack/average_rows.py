"""``xnnpack.average_rows``"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.builtin.xnnpack.floats import is_plain_float
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    is_static,
    op_name,
    operand,
    reduced_axes,
    require,
    shape,
)
from et_passkit.passes.legalising import require_values_alone, substitute_results

_LONGEST_ROW = 2**16  # XNNPACK adds a row up in order, so its error grows with the length.


class AverageRows(Rewrite[Node]):
    """XNNPACK's one mean is over the plane of an image, so each norm would cut the delegate.

    mean(x, -1)    ->  mean(view(x, [-1, 1, width, 1]), [2, 3])
    layer_norm(x)  ->  c = x - mean(x); c * rsqrt(mean(c * c) + eps) * weight + bias
    """

    anchors = ("mean", "layer_norm")
    verb = "delegated"

    def match(self, node: Node, program: Program) -> Node | None:
        sizes, args = shape(operand(node)), arguments(node)
        if op_name(node) == "mean":
            is_last = reduced_axes(node) == [len(sizes) - 1] and args.get("dtype") is None
        else:
            is_last = len(args["normalized_shape"]) == 1
        return node if is_last and len(sizes) > 1 and is_plain_float(node) else None

    def check(self, node: Node, program: Program) -> None:
        *outer, width = shape(operand(node))
        require(is_static(width), "the length of its rows is dynamic")
        require(0 < width <= _LONGEST_ROW, f"its rows have {width:,} values")
        require(sum(not is_static(size) for size in outer) < 2, "it has two dynamic sizes")
        require(math.prod(filter(is_static, outer)), "it is empty")
        require_values_alone(node)

    def replace(self, node: Node, edit: Editor) -> None:
        args, (*outer, width) = arguments(node), shape(operand(node))
        rows = [size if is_static(size) else -1 for size in outer]

        def mean(x: Tensor, keepdim: bool = True) -> Tensor:
            return x.view(-1, 1, width, 1).mean([2, 3], True).view(rows + [1] * keepdim)

        def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            centred = x - mean(x)
            y = centred * torch.rsqrt(mean(centred * centred) + args["eps"])
            y = y if weight is None else y * weight
            return y if bias is None else y + bias

        if op_name(node) == "mean":
            result = edit.emit(mean, operand(node), args["keepdim"])
        else:
            result = edit.emit(norm, operand(node), args["weight"], args["bias"])
        substitute_results(edit, node, [result])
