"""``xnnpack.average_planes``"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.builtin.xnnpack.passes.floats import is_live_float
from et_passkit.builtin.xnnpack.passes.means import plane_means, require_summable
from et_passkit.builtin.xnnpack.passes.runs import view_sizes
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    is_static,
    only_user,
    op_name,
    operand,
    require,
    same_shape,
    same_size,
    shape,
)
from et_passkit.passes.legalising import require_values_alone, substitute_results


@dataclass(frozen=True)
class Norm:
    """``result`` is ``source``, normalised in each of its ``groups`` of channels."""

    source: Node
    result: Node
    groups: int
    weight: Node | None
    bias: Node | None
    eps: float


class AveragePlanes(Rewrite[Norm]):
    """A group or instance norm would cut the delegate, and have its image transposed twice.

        c = x - mean(x); e = mean(c)
        group_norm(x)  ->  (c - e) * rsqrt(mean(c * c) - e * e + eps) * weight + bias

    ``e`` is the rounding error of the first mean, which matters where the values are large.
    """

    anchors = ("native_group_norm", "batch_norm")
    verb = "delegated"

    def match(self, node: Node, program: Program) -> Norm | None:
        if not is_live_float(node, program):
            return None
        if op_name(node) == "batch_norm":
            return _instance_norm(node)
        require_values_alone(node)
        args = arguments(node)
        return Norm(args["input"], node, args["group"], args["weight"], args["bias"], args["eps"])

    def check(self, norm: Norm, program: Program) -> None:
        _, channels, *plane = shape(norm.source)
        require(is_static(channels), "its channels are dynamic")
        is_viewable = len(plane) == 2 or view_sizes(norm.source).count(-1) < 2
        require(is_viewable, "it has two dynamic sizes")
        require_summable(math.prod(plane), program)

    def replace(self, norm: Norm, edit: Editor) -> None:
        batch, channels, *plane = sizes = view_sizes(norm.source)
        width = channels // norm.groups

        def mean(image: Tensor) -> Tensor:
            means = plane_means(image)
            if width == 1:
                return means
            of_groups = plane_means(means.reshape(-1, norm.groups, width, 1)).reshape(-1, 1)
            return (of_groups * torch.tensor([1.0] * width)).view(-1, channels, 1, 1)

        def normalised(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            is_image = len(plane) == 2
            image = x if is_image else x.view(batch, channels, max(math.prod(plane), -1), 1)
            centred = image - mean(image)
            error = mean(centred)
            gain = torch.rsqrt((mean(centred * centred) - error * error).relu() + norm.eps)
            gain = gain if weight is None else gain * weight.view(1, -1, 1, 1)
            shift = -error * gain
            y = centred * gain + (shift if bias is None else shift + bias.view(1, -1, 1, 1))
            return y if is_image else y.reshape(sizes)

        result = edit.emit(normalised, norm.source, norm.weight, norm.bias)
        substitute_results(edit, norm.result, [result])


def _instance_norm(node: Node) -> Norm | None:
    """In edge it is the batch norm of one image that has the channels of all."""
    args, merged = arguments(node), operand(node)
    result = (item := only_user(node)) and item.args[1] == 0 and only_user(item)
    if "running_mean" in args or not result or {op_name(merged), op_name(result)} != {"view"}:
        return None
    source = operand(merged)
    affine = [n and operand(n) for n in (args["weight"], args["bias"]) if not n or _repeats(n)]
    is_merged = same_size(shape(merged)[0], 1) and same_shape(shape(merged)[2:], shape(source)[2:])
    if len(affine) < 2 or not (is_merged and same_shape(shape(source), shape(result))):
        return None
    if len(shape(source)) < 3 or any(
        n and not same_shape(shape(n), shape(source)[1:2]) for n in affine
    ):
        return None
    return Norm(source, result, shape(source)[1], affine[0], affine[1], args["eps"])


def _repeats(node: Node) -> bool:
    return op_name(node) == "repeat"
