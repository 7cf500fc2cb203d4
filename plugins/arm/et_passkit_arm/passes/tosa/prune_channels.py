"""``arm.prune_channels``"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    is_static,
    only_user,
    op_name,
    operand,
    shape,
    value,
)
from et_passkit_arm.passes.tosa import nodes
from et_passkit_arm.passes.tosa.bounds import Bounds, any_codes, bounds_after
from et_passkit_arm.passes.tosa.nodes import DENSE, DEPTHWISE

_CHANNELWISE = frozenset(
    f"tosa.{name}" for name in "RESCALE CLAMP TABLE AVG_POOL2D MAX_POOL2D".split()
)
_SIZES_AT = {"tosa.RESHAPE": 1, "tosa.SLICE": 2}


@dataclass(frozen=True)
class Chain:
    """A dense layer, the nodes after it that keep channels apart, and the layers that mix them.

    Attributes:
        lowest: The least code of each channel where the readers get it.
    """

    steps: list[Node]
    readers: list[Node]
    lowest: Tensor
    kept: Tensor


class PruneChannels(Rewrite[Chain]):
    """Training leaves channels that no input can move off one code, or that no weight reads.

    They are not computed. What a constant one gave to the next layer goes into that layer's bias.
    """

    anchors = (DENSE,)
    verb = "pruned"

    def match(self, node: Node, program: Program) -> Chain | None:
        if program.in_branch(node) or not nodes.is_int8_layer(node, program):
            return None
        steps = [node]
        while (user := only_user(steps[-1])) and _keeps_channels(user, steps[-1], program):
            steps.append(user)
        readers = list(steps[-1].users)
        if not readers or not all(_mixes(reader, steps[-1], program) for reader in readers):
            return None
        bounds = any_codes(shape(operand(node))[-1])
        for step in steps:
            bounds = bounds_after(step, bounds, program)
        kept = torch.stack([_needs(reader, bounds, program) for reader in readers]).any(0)
        kept[0] |= not kept.any()  # TOSA has no empty tensors.
        return None if kept.all() else Chain(steps, readers, bounds[0], kept)

    def replace(self, chain: Chain, edit: Editor) -> None:
        result, kept = operand(chain.steps[0]), chain.kept
        for step in chain.steps:
            result = _narrowed(step, result, kept, edit.before(step))
        for reader in chain.readers:
            weight, bias = nodes.parameters(reader, edit.program)
            constants = chain.lowest[~kept] - nodes.input_zero_point(reader)
            bias = bias + (weight[..., ~kept] * constants).sum((1, 2, 3)).to(bias.dtype)
            here = edit.before(reader)
            here.replace(
                reader, nodes.with_parameters(here, reader, result, weight[..., kept], bias)
            )


def _keeps_channels(node: Node, source: Node, program: Program) -> bool:
    name = op_name(node)
    if name not in (*_CHANNELWISE, *_SIZES_AT, DEPTHWISE, "tosa.PAD") or node.args[0] is not source:
        return False
    if not is_static(*shape(node)) or shape(node)[-1:] != shape(source)[-1:]:
        return False
    if name == "tosa.RESCALE":
        return value(node).dtype == torch.int8 and not any(node.kwargs.values())
    return name != DEPTHWISE or nodes.is_int8_layer(node, program)


def _mixes(node: Node, source: Node, program: Program) -> bool:
    return op_name(node) == DENSE and node.args[0] is source and nodes.is_int8_layer(node, program)


def _needs(reader: Node, bounds: Bounds, program: Program) -> Tensor:
    """Padding is the zero point, so a bias cannot stand for another constant at the border."""
    lowest, highest = bounds
    pad: Any = reader.args[4]
    is_bias = (lowest == highest) & ((lowest == nodes.input_zero_point(reader)) | (not any(pad)))
    return nodes.parameters(reader, program)[0].flatten(0, 2).any(0).bool() & ~is_bias


def _narrowed(node: Node, source: Node, kept: Tensor, edit: Editor) -> Node:
    name, changes = op_name(node), dict[int, Any]({0: source})
    if name in nodes.CONVOLUTIONS:
        weight, bias = nodes.parameters(node, edit.program)
        weight = weight[kept] if name == DENSE else weight[:, :, kept]
        return nodes.with_parameters(edit, node, source, weight, bias[kept])
    if name in _SIZES_AT:
        changes[_SIZES_AT[name]] = nodes.shape_node(edit, [*shape(node)[:-1], int(kept.sum())])
    elif name == "tosa.RESCALE" and len(scales := nodes.scales_of(node)) > 1:
        changes[2] = [scale for scale, is_kept in zip(scales, kept, strict=True) if is_kept]
    return nodes.call_again(edit, node, changes)
