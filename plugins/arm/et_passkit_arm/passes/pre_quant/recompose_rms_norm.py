"""``arm.recompose_rms_norm``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    is_static,
    is_tensor,
    only_user,
    op_name,
    operand,
    reduced_axes,
    require,
    require_private,
    shape,
)


@dataclass(frozen=True)
class Norm:
    x: Node
    eps: float
    region: list[Node]


class RecomposeRmsNorm(Rewrite[Norm]):
    """As decoders write it, its square is rounded to 16 bits. ``arm.wide_layer_norm`` avoids that.

    x * rsqrt(mean(x ** 2, -1) + eps)  ->  rms_norm(x, eps)
    """

    anchors = ("rsqrt",)
    verb = "recomposed"

    def match(self, node: Node, program: Program) -> Norm | None:
        shifted, result = operand(node), only_user(node)
        if op_name(shifted) != "add" or op_name(mean := operand(shifted)) != "mean" or not result:
            return None
        eps, square = arguments(shifted)["other"], operand(mean)
        x = square.all_input_nodes[0] if square.all_input_nodes else square
        is_square = (op_name(square), square.args) in (("pow", (x, 2)), ("mul", (x, x)))
        is_scaled = op_name(result) == "mul" and set(result.args) == {x, node}
        if not (is_square and is_scaled and is_tensor(x) and isinstance(eps, float) and eps > 0):
            return None
        is_by_row = reduced_axes(mean) == [len(shape(x)) - 1] and arguments(mean).get("keepdim")
        is_plain = arguments(shifted).get("alpha", 1) == 1 and not arguments(mean).get("dtype")
        return (
            Norm(x, eps, [square, mean, shifted, node, result]) if is_by_row and is_plain else None
        )

    def check(self, norm: Norm, program: Program) -> None:
        require(is_static(shape(norm.x)[-1]), "the length of its rows is dynamic")
        require(not program.is_written(norm.x), "its input is changed in place")
        require_private(norm.region)

    def replace(self, norm: Norm, edit: Editor) -> None:
        result, width = norm.region[-1], [int(shape(norm.x)[-1])]
        here = edit.before(result)
        whole = here.call(torch.ops.aten.rms_norm.default, norm.x, width, None, norm.eps)
        here.substitute(result, whole, norm.region)
