"""Rank a model's layers by the harm that quantizing each does to the output.

A layer's own error does not tell its harm, because later layers may amplify or discard it. So the
model is run once for each layer, with that layer alone quantized.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from et_passkit.accuracy.sources import Watched, flipping_steps, lossy_quantizes
from et_passkit.engine.ops import operand, written_as
from et_passkit.engine.program import Program
from et_passkit.engine.provenance import locate, module_call
from et_passkit.quantization.layers import is_dequantize, is_qdq, is_quantize, nearest_located
from et_passkit.quantization.unrounded import rounding_only_at
from et_passkit.reporting.accuracy import LayerError
from et_passkit.reporting.progress import Progress
from et_passkit.verification.evaluator import Semantics
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.noise import Noise
from et_passkit.verification.outputs import worst_db
from et_passkit.verification.work import operations

# All runs together get about ten seconds of one core, unless one batch alone takes more. More
# batches than this no longer change the ranking.
_MOST_OPERATIONS, _MOST_BATCHES = 5e11, 8


@dataclass
class _Layer:
    """Error arises at its ``sources``. The values of its ``points``, in order, are its own."""

    nodes: list[Node] = field(default_factory=list)
    sources: set[Node] = field(default_factory=set)
    points: list[Node] = field(default_factory=list)
    own: Noise = field(default_factory=Noise)
    accumulated: Noise = field(default_factory=Noise)
    low: float = math.inf
    high: float = -math.inf
    outputs: list[list[Any]] = field(default_factory=list)


def rank_layers(
    unfolded: Program, batches: Sequence[Sequence[Any]], progress: Progress
) -> tuple[LayerError, ...]:
    """Worst first. ``unfolded`` is a quantized graph that still has its float weights."""
    batches = batches[:_MOST_BATCHES]
    steps = flipping_steps(unfolded, batches)
    layers = _layers(unfolded, [*lossy_quantizes(unfolded, batches), *steps])
    affordable = _MOST_OPERATIONS / (operations(Eager(unfolded), batches[0]) * max(len(layers), 1))
    batches = batches[: max(1, int(affordable))]
    points = {*steps, *(point for layer in layers for point in layer.points)}
    floats = Watched(unfolded, rounding_only_at(unfolded, ()), points)
    whole = Watched(unfolded, Semantics(), points)

    def only(layer: _Layer) -> Watched:
        """Its own steps flip as they do in the quantized model, and no others."""

        def flip(node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
            if node not in steps:
                return result
            return (whole if node in layer.sources else floats).values[node].clone()

        semantics = rounding_only_at(unfolded, layer.sources).with_hook(flip)
        return Watched(unfolded, semantics, layer.points[-1:])

    alone = list(map(only, layers))
    expected = []
    for count, batch in enumerate(batches):
        expected.append(floats(batch))
        whole(batch)
        for done, (layer, run) in enumerate(zip(layers, alone, strict=True), count * len(layers)):
            progress("Ranking layers", done, len(layers) * len(batches))
            layer.outputs.append(run(batch))
            _measure(layer, floats.values, run.values, whole.values)
            run.values = {}
    rows = [_row(layer, position, expected) for position, layer in enumerate(layers)]
    return tuple(sorted(rows, key=lambda row: (row.harm_db, row.own_db)))


def _measure(layer: _Layer, *runs: Mapping[Node, torch.Tensor]) -> None:
    (floats, alone, whole), last = runs, layer.points[-1]
    if all(last in values for values in runs):  # A branch may not have been taken.
        layer.own.add(floats[last], alone[last])
        layer.accumulated.add(floats[last], whole[last])
    for values in (floats[point].double() for point in layer.points if point in floats):
        if (finite := values[values.isfinite()]).numel():
            layer.low = min(layer.low, float(finite.min()))
            layer.high = max(layer.high, float(finite.max()))


def _row(layer: _Layer, position: int, expected: list[list[Any]]) -> LayerError:
    return LayerError(
        location=locate(layer.nodes[0]),
        module=module_call(layer.nodes[0])[1],
        operators=tuple(dict.fromkeys(map(written_as, layer.nodes))),
        harm_db=worst_db(expected, layer.outputs),
        own_db=layer.own.sqnr_db,
        accumulated_db=layer.accumulated.sqnr_db,
        range=(layer.low, layer.high) if layer.low <= layer.high else (0.0, 0.0),
        position=position,
    )


def _layers(program: Program, sources: list[Node]) -> list[_Layer]:
    layers: dict[Hashable, _Layer] = defaultdict(_Layer)
    for source in sources:
        node = point = source
        if is_quantize(source):
            node, point = operand(source), next(filter(is_dequantize, source.users))
            if node.op != "call_function" or program.is_constant(node):
                node = point = _first_reader(program, point)
        located = nearest_located(node)
        layer = layers[locate(located) or located, module_call(located)[0]]
        layer.nodes.append(located)
        layer.sources.add(source)
        layer.points.append(point)
    order = {node: position for position, node in enumerate(program.nodes())}
    for layer in layers.values():
        layer.points.sort(key=order.__getitem__)
    return sorted(layers.values(), key=lambda layer: order[layer.points[-1]])


def _first_reader(program: Program, node: Node) -> Node:
    """The layer that a weight or an input is quantized for."""
    while is_qdq(node) or program.is_constant(node):
        readers = [user for user in node.users if user.op == "call_function" and user.users]
        if not readers:
            break
        node = min(readers)
    return node
