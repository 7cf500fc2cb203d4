"""The elementwise function that follows a layer of a quantized graph, however it is spelled."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from et_passkit.engine import (
    Program,
    arguments,
    is_pointwise,
    is_tensor,
    op_name,
    operand,
    same_shape,
    shape,
    users,
    value,
)
from et_passkit.engine.aliasing import written
from et_passkit.quantization.layers import is_qdq


class Nonlinearity:
    """All that is read of the layer goes through it. It has no rounding, and may do nothing."""

    def __init__(self, layer: Node, program: Program) -> None:
        self._layer, self._steps = layer, _steps_after(layer, program)
        read = {source for step in self._steps for source in step.all_input_nodes}
        self._constants = {node: program.constant(node) for node in read - {layer, *self._steps}}

    def __call__(self, x: Tensor) -> Tensor:
        known: dict[Node, Any] = {**self._constants, self._layer: x}
        for step in self._steps:
            if is_qdq(step):
                x = known[step] = known[operand(step)]
            else:
                own = known | {node: known[node].clone() for node in written(step)}
                args, kwargs = map_arg((step.args, step.kwargs), own.__getitem__)
                x = known[step] = step.target(*args, **kwargs)  # type: ignore[operator]
        return x

    def with_slopes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Its result, and its derivative there: zero where that is not finite, or not known."""
        with torch.inference_mode(False), torch.enable_grad():
            result = self(x := x.clone().requires_grad_())
            try:
                (slopes,) = torch.autograd.grad(result.sum(), x)
            except RuntimeError:
                slopes = torch.zeros_like(x)
        return result.detach(), slopes.nan_to_num(0, 0, 0)


def has_one_tap(layer: Node) -> bool:
    return math.prod(shape(arguments(layer)["weight"])[1:]) == 1


def _steps_after(layer: Node, program: Program) -> list[Node]:
    """Up to the last node that alone carries the value on."""
    inside, pending, length = [layer], set(users(layer)), 1
    while pending and _is_elementwise(node := min(pending), inside, program):
        inside.append(node)
        if not (pending := pending - {node}):
            length = len(inside)
        pending.update(users(node))
    return inside[1:length]


def _is_elementwise(node: Node, inside: list[Node], program: Program) -> bool:
    if not all(source in inside or program.is_constant(source) for source in node.all_input_nodes):
        return False
    if is_qdq(node):
        return True
    is_gain = op_name(node) == "convolution" and has_one_tap(node)
    if not ((is_gain or is_pointwise(node)) and is_tensor(node)):
        return False
    return value(node).is_floating_point() and same_shape(shape(node), shape(inside[0]))
