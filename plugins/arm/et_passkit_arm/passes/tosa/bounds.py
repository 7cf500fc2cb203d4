"""The least and the greatest value of each channel of an integer tensor, for any input."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Program, op_name
from et_passkit_arm.passes.tosa import nodes

Bounds = tuple[Tensor, Tensor]
_INT8 = -128, 127
_SLACK = 0.01  # Of a step. The chip's multiplier is not quite the scale, and may round a tie apart.


def any_codes(channels: int) -> Bounds:
    lowest, highest = (torch.full((channels,), code, dtype=torch.float64) for code in _INT8)
    return lowest, highest


def bounds_after(node: Node, bounds: Bounds, program: Program) -> Bounds:
    """For an int8 layer, or a node that keeps channels apart, from the bounds of its input."""
    name, (lowest, highest) = op_name(node), bounds
    args: Any = node.args
    if name in nodes.CONVOLUTIONS:
        return _of_sums(node, bounds, program)
    if name == "tosa.RESCALE":
        scales = torch.tensor(nodes.scales_of(node), dtype=torch.float64)
        ends = ((x - args[3]) * scales + args[4] for x in bounds)
        lowest, highest = (x + slack for x, slack in zip(ends, (-_SLACK, _SLACK), strict=True))
        return lowest.round().clamp(*_INT8), highest.round().clamp(*_INT8)
    if name == "tosa.CLAMP":
        return lowest.clamp(*args[1:3]), highest.clamp(*args[1:3])
    if name == "tosa.PAD":
        fill: Any = node.kwargs["value"]
        return lowest.clamp(max=fill), highest.clamp(min=fill)
    moves = name in ("tosa.RESHAPE", "tosa.SLICE", "tosa.MAX_POOL2D")
    averages = name == "tosa.AVG_POOL2D" and _is_same_number(args[1], args[2], program)
    return bounds if moves or averages else any_codes(len(lowest))


def _of_sums(layer: Node, bounds: Bounds, program: Program) -> Bounds:
    weight, bias = nodes.parameters(layer, program)
    lowest, highest = (x - nodes.input_zero_point(layer) for x in bounds)
    pad: Any = layer.args[4]
    if any(pad):
        lowest, highest = lowest.clamp(max=0), highest.clamp(min=0)
    is_dense = op_name(layer) == nodes.DENSE
    taps = (1, 2) if is_dense else (0, 1, 3)
    gains, losses = (x.sum(taps).double() for x in (weight.clamp(min=0), weight.clamp(max=0)))
    product = torch.matmul if is_dense else torch.mul
    return (
        product(gains, lowest) + product(losses, highest) + bias,
        product(gains, highest) + product(losses, lowest) + bias,
    )


def _is_same_number(first: Any, second: Any, program: Program) -> bool:
    found = [program.constant(x) if isinstance(x, Node) else x for x in (first, second)]
    return all(x is not None for x in found) and bool(found[0] == found[1])
