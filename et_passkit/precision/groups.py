"""The layers that must have one precision together, and what each such group costs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from et_passkit.accuracy.sources import lossy_quantizes
from et_passkit.calibration.weights import Weight, weights_of
from et_passkit.engine.ops import is_tensor, operand, value
from et_passkit.engine.program import Program
from et_passkit.quantization.layers import Layer, is_qdq, layer_of
from et_passkit.quantization.overrides import Overrides
from et_passkit.toolchain.parts import OperatorCost

WIDE_COST = 2  # Twice the bits take a multiplier, or a bus, twice as long.


@dataclass(eq=False)
class Group:
    """A layer, and those after it that only move its result or are fused with it."""

    layers: list[Layer] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    costs: list[OperatorCost] = field(default_factory=list)

    @property
    def waits_for_weights(self) -> bool:
        return bool(self.weights) and any(cost.floor is not None for cost in self.costs)

    def saving(self, is_narrowed: bool, weight_share: float) -> float:
        """An estimate, for half the bits in activations and a share of those in weights."""
        left = 0.0
        for cost in self.costs:
            work = cost.value if cost.floor is None else cost.floor
            reading = 0 if cost.floor is None else cost.value * weight_share
            left += max(work / WIDE_COST if is_narrowed else work, reading)
        return sum(cost.value for cost in self.costs) - left


def groups_of(
    unfolded: Program, batch: Sequence[Any], overrides: Overrides, costs: Iterable[OperatorCost]
) -> list[Group]:
    """In the order of execution, without the layers that the user has overridden."""
    lossy = lossy_quantizes(unfolded, [batch])
    rounding = {layer_of(node) for node in map(operand, lossy)}
    by_layer: dict[Layer, Group] = {}
    for node in filter(computes_floats, unfolded.nodes()):
        if overrides.at(node):
            continue
        if (layer := layer_of(node)) not in by_layer:
            sources = [s for s in node.all_input_nodes if not unfolded.is_constant(s)]
            if layer not in rounding:
                sources = list(map(_unrounded, sources))
            before = (by_layer.get(layer_of(s)) for s in sources if computes_floats(s))
            by_layer[layer] = next(filter(None, before), None) or Group()
            by_layer[layer].layers.append(layer)
        by_layer[layer].nodes.append(node)
    for weight in weights_of(unfolded):
        if group := by_layer.get(layer_of(weight.layer)):
            group.weights.append(weight)
    for cost in costs:
        if group := by_layer.get(layer_of(cost.node)):
            group.costs.append(cost)
    return list(dict.fromkeys(by_layer.values()))


def merged(groups: Sequence[Group], most: int) -> list[Group]:
    """Neighbours joined, so that there are no more than ``most``."""
    size = math.ceil(len(groups) / max(most, 1))
    joined = [Group() for _ in groups[:: size or 1]]
    for position, group in enumerate(groups):
        for name, items in vars(group).items():
            getattr(joined[position // size], name).extend(items)
    return joined


def computes_floats(node: Node) -> bool:
    if node.op != "call_function" or is_qdq(node):
        return False
    has_several_results = isinstance(value(node), tuple | list)
    return has_several_results or (is_tensor(node) and value(node).is_floating_point())


def _unrounded(node: Node) -> Node:
    while is_qdq(node):
        node = operand(node)
    return node
