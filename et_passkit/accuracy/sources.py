"""The nodes of a quantized graph at which error arises, and runs with only some of them at work."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine.ops import find, is_tensor, operand
from et_passkit.engine.program import Program
from et_passkit.quantization.layers import is_dequantize, is_quantize
from et_passkit.quantization.unrounded import rounding_only_at
from et_passkit.verification.evaluator import Semantics
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.noise import Noise

_STEPS = frozenset("sign sgn signbit round floor ceil trunc gt ge lt le eq ne".split())
# What int8 leaves after a few ordinary layers. An operand with more noise has a culprit upstream.
_ORDINARY_DB = 20.0


class Watched(Eager):
    """Keeps the first value of some nodes in the latest call."""

    def __init__(self, program: Program, semantics: Semantics, nodes: Collection[Node]) -> None:
        self.values: dict[Node, torch.Tensor] = {}

        def keep(node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
            if node in nodes and node not in self.values and isinstance(result, torch.Tensor):
                self.values[node] = result.clone()
            return result

        super().__init__(program, semantics.with_hook(keep))

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        self.values = {}
        return super().__call__(inputs)


def lossy_quantizes(program: Program, batches: Sequence[Sequence[Any]]) -> list[Node]:
    """The others, as behind a reshape, only repeat a rounding that is some earlier layer's."""
    lossy: set[Node] = set()
    given: dict[Node, torch.Tensor] = {}

    def watch(node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
        if is_quantize(node):
            given[node] = operands[operand(node)].clone()
        elif is_dequantize(node) and not torch.equal(given.pop(operand(node), result), result):
            lossy.add(operand(node))
        return result

    run = Eager(program, Semantics(hooks=(watch,)))
    for batch in batches:
        run(batch)
    return [node for node in program.nodes() if node in lossy]


def flipping_steps(program: Program, batches: Sequence[Sequence[Any]]) -> list[Node]:
    """The step functions that turn ordinary rounding noise into another result.

    More bits before such a step make that rarer and no smaller, so the error is the step's own.
    """
    steps = list(filter(is_tensor, find(program.graph, _STEPS)))
    noise = {node: Noise() for step in steps for node in (step, *step.all_input_nodes)}
    runs = [Watched(program, way, noise) for way in (rounding_only_at(program, ()), Semantics())]
    for batch in batches if steps else ():
        for run in runs:
            run(batch)
        for node, floats in runs[0].values.items():
            noise[node].add(floats, runs[1].values[node])
    return [
        step
        for step in steps
        if noise[step].noise and all(noise[n].sqnr_db >= _ORDINARY_DB for n in step.all_input_nodes)
    ]
