"""Operators whose channels can be put in another order by reordering their weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine import aliasing
from et_passkit.engine.axes import reduced_axes
from et_passkit.engine.convolution import Convolution, float_weight
from et_passkit.engine.editor import Editor
from et_passkit.engine.ops import (
    RESHAPES,
    arguments,
    is_pointwise,
    is_tensor,
    op_name,
    shape,
    users,
)
from et_passkit.engine.program import Program
from et_passkit.engine.refusals import Refusal, require
from et_passkit.engine.sizes import is_static, same_shape, same_size

_SPATIAL = frozenset(
    "max_pool2d avg_pool2d adaptive_avg_pool2d upsample_nearest2d upsample_bilinear2d".split()
)
_VECTORS = ("weight", "bias", "running_mean", "running_var")


@dataclass(frozen=True)
class Channelwise:
    """An operator that computes channel ``k`` from channel ``k`` of its operands alone.

    Attributes:
        operands: The arguments that are activations with a value for each channel.
        weights: The constants with a value for each channel, and the axis that holds those.
    """

    node: Node
    operands: Mapping[str, Node]
    weights: Mapping[str, tuple[torch.Tensor, int]]

    @classmethod
    def at(cls, node: Node, program: Program) -> Channelwise | None:
        """None for other operators. One whose weights cannot be reordered is refused."""
        if not is_tensor(node) or len(shape(node)) < 2 or not is_static(shape(node)[1]):
            return None
        args = arguments(node)
        if is_pointwise(node):
            return cls._pointwise(node, program)
        if not _keeps_channels_apart(node):
            return None
        learns = args.get("training") and args.get("running_mean") is not None
        require(not learns, f"{node.name} is in training mode")
        weights = {
            key: (float_weight(args[key], program, key), 0)
            for key in _VECTORS
            if args.get(key) is not None and shape(args[key])[0] > 1
        }
        return cls(node, {"input": args["input"]}, weights)

    @classmethod
    def _pointwise(cls, node: Node, program: Program) -> Channelwise:
        operands, weights = {}, {}
        for key, argument in arguments(node).items():
            if not is_tensor(argument):
                continue
            axis = 1 - (len(shape(node)) - len(shape(argument)))
            if axis < 0 or same_size(shape(argument)[axis], 1):
                continue
            if program.is_constant(argument):
                weights[key] = (float_weight(argument, program, "operand"), axis)
            else:
                require(axis == 1, f"the operands of {node.name} differ in rank")
                operands[key] = argument
        return cls(node, operands, weights)

    def reorder(self, edit: Editor, order: Sequence[int], **operands: Node) -> Node:
        """Call the operator on ``operands`` whose channel ``k`` is the old channel ``order[k]``."""
        changes: dict[str, Any] = {
            key: edit.constant(
                tensor.index_select(axis, torch.tensor(order)), key, [arguments(self.node)[key]]
            )
            for key, (tensor, axis) in self.weights.items()
        }
        for key, argument in arguments(self.node).items():  # Those that count the channels.
            if key == "groups" and operands:
                changes[key] = len(order)
            elif key in ("size", "shape"):
                changes[key] = [argument[0], len(order), *argument[2:]]
        return edit.call_like(self.node, **operands, **changes)


@dataclass(frozen=True)
class Producer:
    """A convolution and the `Channelwise` operators after it, which can emit any channel order."""

    layers: tuple[Channelwise, ...]

    @classmethod
    def of(cls, result: Node, readers: Sequence[Node], program: Program) -> Producer:
        """The producer of a value that only ``readers`` use, or a refusal."""
        layers: dict[Node, Channelwise] = {}
        pending = [result]
        while pending:
            if (node := pending.pop()) not in layers:
                layers[node] = _as_source(node, program) or _as_link(node, program)
                pending += layers[node].operands.values()
        for node in layers:
            allowed = {*layers, *(readers if node is result else ())}
            require(set(users(node)) <= allowed, f"the value of {node.name} is also used elsewhere")
            for reader in users(node):  # A weight or gate that is shared by all channels.
                require(
                    reader in readers or node in layers[reader].operands.values(),
                    f"{reader.name} mixes the channels of {node.name}",
                )
        return cls(tuple(layers[node] for node in sorted(layers)))

    def reorder(self, edit: Editor, order: Sequence[int]) -> Node:
        """A copy of the result whose channel ``k`` is the old channel ``order[k]``.

        ``order`` may leave channels out, and those are not computed.
        """
        built: dict[Node, Node] = {}
        for layer in self.layers:
            operands = {key: built[node] for key, node in layer.operands.items()}
            built[layer.node] = layer.reorder(edit.before(layer.node), order, **operands)
        return built[self.layers[-1].node]

    @property
    def nodes(self) -> list[Node]:
        """The old operators, as a region for `Editor.substitute`."""
        return [layer.node for layer in self.layers]

    def erase(self, edit: Editor) -> None:
        """Erase the old operators, as `Editor.substitute` does when it is given `nodes`."""
        for node in reversed(self.nodes):
            edit.erase(node)


def _as_source(node: Node, program: Program) -> Channelwise | None:
    conv = Convolution.at(node)
    if conv is None or conv.groups != 1:
        return None
    weights = {"weight": (float_weight(conv.weight, program), int(conv.transposed))}
    if conv.bias is not None:
        weights["bias"] = (float_weight(conv.bias, program, "bias"), 0)
    return Channelwise(node, {}, weights)


def _as_link(node: Node, program: Program) -> Channelwise:
    link = Channelwise.at(node, program)
    if link is None or not link.operands:
        raise Refusal(f"{node.name} has no weights that could take the order of the channels")
    written = set(aliasing.written(node))
    require(written <= {*link.operands.values()}, f"{node.name} changes a weight in place")
    return link


def _keeps_channels_apart(node: Node) -> bool:
    name, args = op_name(node), arguments(node)
    if not is_tensor(args.get("input")):
        return False
    before, after = shape(args["input"]), shape(node)
    if not same_shape(before[:2], after[:2]):
        return False
    if conv := Convolution.at(node):
        return conv.is_depthwise
    if name in ("mean", "sum", "amax", "amin"):
        return min(reduced_axes(node)) > 1
    if name == "pad":
        return len(args["pad"]) <= 2 * (len(before) - 2)
    if name == "dropout":
        return not args["train"]
    if name in _SPATIAL:
        return len(before) == 4
    return name in ("batch_norm", "prelu", "clone", "alias") or name in RESHAPES
