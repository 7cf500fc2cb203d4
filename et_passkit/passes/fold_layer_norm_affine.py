"""``core.fold_layer_norm_affine``"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine import (
    Convolution,
    Editor,
    Program,
    Refusal,
    Rewrite,
    arguments,
    float_weight,
    is_static,
    normalize_axis,
    op_name,
    permutation_of,
    require,
    shape,
    users,
)
from et_passkit.engine.gradients import is_detach
from et_passkit.engine.ops import RESHAPES


@dataclass(frozen=True)
class Affine:
    norm: Node
    layers: list[Node]

    def folded(self, layer: Node, program: Program) -> dict[str, torch.Tensor]:
        """A layer's weight and bias, with the norm's scale and shift in them."""
        scale, shift, weight, bias = (
            node and float_weight(node, program, key)
            for owner in (self.norm, layer)
            for key in ("weight", "bias")
            for node in [arguments(owner)[key]]
        )
        per_input = (-1, *[1] * (weight.dim() - 2))
        folded = {"weight": weight if scale is None else weight * scale.view(per_input)}
        if shift is not None:
            offset = (weight.double() * shift.view(per_input)).flatten(1).sum(1)
            folded["bias"] = (offset if bias is None else offset + bias).to(weight.dtype)
        return folded


class FoldLayerNormAffine(Rewrite[Affine]):
    """The layers after a layer norm can apply its scale and shift.

    linear(layer_norm(x, g, s), w, b)  ->  linear(layer_norm(x), w * g, b + w @ s)
    """

    anchors = ("layer_norm",)
    verb = "folded"

    def match(self, node: Node, program: Program) -> Affine | None:
        args = arguments(node)
        if args["weight"] is None and args["bias"] is None:
            return None
        require(len(args["normalized_shape"]) == 1, "it normalises several dims")
        return Affine(node, [*_layers(node, len(shape(node)) - 1)])

    def check(self, found: Affine, program: Program) -> None:
        for layer in found.layers:
            for tensor in found.folded(layer, program).values():
                require(tensor.dtype.itemsize >= 4, "half precision would round the fold")
                require(tensor.isfinite().all(), "the folded weights overflow")

    def replace(self, found: Affine, edit: Editor) -> None:
        folded = {layer: found.folded(layer, edit.program) for layer in found.layers}
        affine = arguments(found.norm)
        edit.replace(found.norm, edit.call_like(found.norm, weight=None, bias=None))
        for layer, tensors in folded.items():
            here = edit.before(layer)
            weights = {
                key: here.constant(tensor, key, [arguments(layer)[key], affine[key]])
                for key, tensor in tensors.items()
            }
            here.substitute(layer, here.call_like(layer, **weights))


def _layers(node: Node, axis: int) -> Iterator[Node]:
    """The layers that take an axis of a value as their input features. Other users are refused."""
    rank = len(shape(node))
    for user in users(node):
        name, args, conv = op_name(user), arguments(user), Convolution.at(user)
        require(node not in (args.get("weight"), args.get("bias")), "its result is a weight")
        require(not is_detach(user), f"{user.name} stops gradients")
        if name == "linear" and axis == rank - 1 and len(shape(args["weight"])) == 2:
            yield user
        elif conv and axis == 1 and conv.groups == 1 and not conv.transposed:
            require(conv.padding and not any(conv.padding), f"{user.name} pads with zeros")
            yield user
        elif name in ("clone", "alias") or (name == "dropout" and not args["train"]):
            yield from _layers(user, axis)
        elif order := permutation_of(user):
            yield from _layers(user, order.index(axis))
        elif name == "slice" and normalize_axis(args["dim"], rank) != axis:
            yield from _layers(user, axis)
        elif name in RESHAPES and (kept := _axis_after(shape(node), shape(user), axis)) is not None:
            yield from _layers(user, kept)
        else:
            raise Refusal(f"{'the output' if name == 'output' else user.name} needs its result")


def _axis_after(before: tuple[int, ...], after: tuple[int, ...], axis: int) -> int | None:
    """Where a reshape leaves an axis that it neither splits nor merges."""
    tail = before[axis:]
    for at in range(len(after)):
        static = is_static(*tail, *after[at:])
        if static and after[at] == tail[0] and math.prod(after[at:]) == math.prod(tail):
            return at
    return None
