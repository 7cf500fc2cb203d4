"""``xnnpack.average_rows``"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.builtin.xnnpack.passes.floats import is_float
from et_passkit.builtin.xnnpack.passes.means import plane_means, require_summable
from et_passkit.builtin.xnnpack.passes.runs import view_sizes
from et_passkit.builtin.xnnpack.passes.storage import TO_FIRST
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    op_name,
    operand,
    reduced_axes,
    require,
    shape,
)
from et_passkit.passes.legalising import require_values_alone, substitute_results


@dataclass(frozen=True)
class Reduction:
    """The operand has the sizes ``[outer, count, inner]``, of which one may be -1."""

    node: Node
    outer: int
    count: int
    inner: int

    def means(self, x: Tensor) -> Tensor:
        """XNNPACK adds whole pixels, so what is not reduced goes into the channels."""
        if self.inner == 1:
            return plane_means(x.view(1, self.outer, self.count, 1))
        return plane_means(x.view(self.outer, self.count, 1, self.inner).permute(TO_FIRST))


class AverageRows(Rewrite[Reduction]):
    """XNNPACK's one mean is over the plane of an image, so each norm would cut the delegate.

    mean(x, -1)    ->  mean(view(x, [1, -1, width, 1]), [2, 3]), and likewise other axes and sums
    layer_norm(x)  ->  c = x - mean(x); c -= mean(c); c * rsqrt(mean(c * c) + eps) * weight + bias
    """

    anchors = ("mean", "sum", "layer_norm")
    verb = "delegated"

    def match(self, node: Node, program: Program) -> Reduction | None:
        if not is_float(node) or program.is_constant(node):
            return None
        sizes, args = view_sizes(operand(node)), arguments(node)
        if op_name(node) == "layer_norm":
            axes = list(range(len(sizes)))[-len(args["normalized_shape"]) :]
        else:
            axes = reduced_axes(node)
            is_taken = op_name(node) == "mean" and (len(sizes), axes) == (4, [2, 3])
            if args.get("dtype") or not shape(node) or (is_taken and args["keepdim"]):
                return None
        first, end = axes[0], axes[-1] + 1
        require(len(axes) == end - first, "its axes are not neighbours")
        require(sizes.count(-1) < 2, "it has two dynamic sizes")
        parts = sizes[:first], sizes[first:end], sizes[end:]
        return Reduction(node, *(max(math.prod(part), -1) for part in parts))

    def check(self, found: Reduction, program: Program) -> None:
        require(found.count != -1, "the length of its rows is dynamic")
        require(found.outer and found.count and found.inner, "it is empty")
        require_summable(found.count, program)
        require_values_alone(found.node)

    def replace(self, found: Reduction, edit: Editor) -> None:
        node, args, source = found.node, arguments(found.node), operand(found.node)

        def reduced(x: Tensor) -> Tensor:
            means = found.means(x).reshape(view_sizes(node))
            return means * found.count if op_name(node) == "sum" else means

        def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            # The longer axis goes innermost. Rank 2 is never stored channels-last.
            is_image = found.outer > found.count
            rows = x.view((1, -1, found.count, 1) if is_image else (-1, found.count))

            def mean(y: Tensor) -> Tensor:
                return plane_means(y) if is_image else found.means(y).reshape(-1, 1)

            near, features = rows - mean(rows), (-1, 1) if is_image else (-1,)
            centred = near - mean(near)  # The first mean of large values is not exact enough.
            y = centred * torch.rsqrt(mean(centred * centred) + args["eps"])
            y = y if weight is None else y * weight.view(features)
            return (y if bias is None else y + bias.view(features)).reshape(view_sizes(source))

        if op_name(node) == "layer_norm":
            result = edit.emit(norm, source, args["weight"], args["bias"])
        else:
            result = edit.emit(reduced, source)
        substitute_results(edit, node, [result])
