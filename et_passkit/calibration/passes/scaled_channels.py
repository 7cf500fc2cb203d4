"""Values whose channels can be scaled together, by the layers that make them and read them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from et_passkit.engine import (
    Convolution,
    Program,
    Refusal,
    arguments,
    float_weight,
    is_static,
    is_tensor,
    op_name,
    operand,
    permutation_of,
    reduced_axes,
    require,
    same_size,
    shape,
    users,
    value,
)
from et_passkit.engine.ops import RESHAPES, written_as

GATED = ("hardswish", "silu")
"""Functions that are ``x * gate(x)``. A scale passes through, if the gate undoes it for itself."""

_HOMOGENEOUS = ("relu", "leaky_relu", "clone", "alias", *GATED)
_POOLS = ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "upsample_nearest2d")
_GATES = ("sigmoid", "hardsigmoid", "hardtanh")


@dataclass
class ScaledChannels:
    """``axes`` has every value with the axis of its channels, the ``producers``' results too."""

    axes: dict[Node, int] = field(default_factory=dict)
    producers: list[Node] = field(default_factory=list)
    consumers: list[Node] = field(default_factory=list)

    @classmethod
    def of(cls, layer: Node, program: Program) -> ScaledChannels:
        """Those that share the scale of a layer's result, or a refusal."""
        found, pending = cls(), [(layer, layer_axis(layer, program))]
        while pending:
            node, axis = pending.pop()
            if node in found.axes or axis is None:
                require(found.axes.get(node, -1) == axis, f"{node.name} mixes its channels")
                continue
            found.axes[node] = axis
            if layer_axis(node, program) == axis:
                found.producers.append(node)
            else:
                pending += [(source, _axis_in(node, axis)) for source in _carriers(node)]
            for user in users(node):
                if layer_axis(user, program) == axis and operand(user) is node:
                    found.consumers.append(user)
                else:
                    require(node in _carriers(user), f"{user.name} needs the values as they are")
                    pending.append((user, _axis_out(user, axis)))
        require(found.consumers, "no layer reads it")
        return found

    @property
    def gated(self) -> list[Node]:
        return [node for node in self.axes if op_name(node) in GATED]


def layer_axis(node: Node, program: Program) -> int | None:
    """That of the channels, for a linear layer or a convolution whose weights can be scaled."""
    conv = Convolution.at(node)
    if not (op_name(node) == "linear" or (conv and not conv.transposed)):
        return None
    require(value(node).dtype == torch.float32, "it is not float32")
    for key in ("weight", "bias"):
        if (stored := arguments(node)[key]) is not None:
            float_weight(stored, program, key)
    return 1 if conv else len(shape(node)) - 1


def _carriers(node: Node) -> list[Node]:
    """The operands whose scale a node's result has."""
    name, args = op_name(node), arguments(node)
    is_plain = name in (*_HOMOGENEOUS, *_POOLS, *RESHAPES, "mean", "permute", "transpose")
    is_padded = name == "pad" and not args.get("value")
    if is_tensor(node) and (is_plain or is_padded or (name == "dropout" and not args["train"])):
        return [operand(node)]
    tensors: list[Node] = [item for item in node.args[:2] if is_tensor(item)]  # type: ignore[misc]
    if name in ("add", "sub") and len(tensors) == 2:
        return tensors
    if name == "mul" and len(scaled := [n for n in tensors if not _is_gate(n)]) == 1:
        return scaled
    if name == "output":
        raise Refusal("the model returns it")
    raise Refusal(f"no scale passes through {written_as(node)}")


def _is_gate(node: Node) -> bool:
    while op_name(node) in (*RESHAPES, "expand", "expand_as"):
        node = operand(node)
    return op_name(node) in _GATES


def _axis_in(node: Node, axis: int) -> int | None:
    rank = len(shape(_carriers(node)[0]))
    return next((own for own in range(rank) if _axis_out(node, own) == axis), None)


def _axis_out(node: Node, axis: int) -> int | None:
    """Where an axis of the operands is in the result. None if it is mixed or lost."""
    name, after = op_name(node), shape(node)
    before, *others = map(shape, _carriers(node))
    if order := permutation_of(node):
        return order.index(axis)
    if name == "mean":
        reduced = reduced_axes(node)
        dropped = sum(other < axis for other in reduced) * (len(after) < len(before))
        return None if axis in reduced else axis - dropped
    if name in RESHAPES:
        if not is_static(*before[axis:], *after[1:]):
            return None
        wanted = before[axis], math.prod(before[axis + 1 :])
        fits = (k for k in range(len(after)) if is_static(after[k]))
        return next((k for k in fits if (after[k], math.prod(after[k + 1 :])) == wanted), None)
    spatial = 2 if name in _POOLS else len(arguments(node)["pad"]) // 2 if name == "pad" else 0
    are_alike = all(
        len(sizes) == len(after) and same_size(sizes[axis], after[axis])
        for sizes in (before, *others)
    )
    return axis if are_alike and axis < len(after) - spatial else None
