"""Run an int8 graph as if only some of its layers were int8, and the others exact."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any

from torch import Tensor
from torch.fx import Node

from et_passkit.engine.ops import operand
from et_passkit.engine.program import Program
from et_passkit.precision.edges import Edge
from et_passkit.quantization.layers import is_dequantize, is_quantize
from et_passkit.verification.evaluator import Semantics
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.noise import noise_of
from et_passkit.verification.outputs import Outputs, worst_db


class Preview:
    """``unfolded`` is a quantized graph that still has its float weights.

    Each dequantize has one reader, so a value can be rounded for one layer and not for another.
    """

    def __init__(self, unfolded: Program, batches: Sequence[Sequence[Any]], widens: bool) -> None:
        """``widens`` is the target's ``widens_results``."""
        self._program, self._batches = unfolded, batches
        self._quantizes = set(filter(is_quantize, unfolded.nodes()))
        self._dequantizes = [n for q in self._quantizes for n in q.users if is_dequantize(n)]
        self._written = set(filter(unfolded.is_written, self._dequantizes))
        self._constants = {node for node in self._dequantizes if unfolded.is_constant(node)}
        self._edges = {node: Edge.at(node, widens) for node in self._dequantizes}
        self._rounded: dict[Node, Tensor] = {}
        self._expected = self._run(set(), {}, len(batches))

    def noise(self, narrow: Set[Node], weights: Mapping[Node, Tensor], count: int) -> float:
        """The worst output's, on ``count`` batches. ``weights`` stand in for those quantizes."""
        return noise_of(worst_db(self._expected[:count], self._run(narrow, weights, count)))

    def _run(self, narrow: Set[Node], weights: Mapping[Node, Tensor], count: int) -> Outputs:
        rounds = {node: edge.is_narrow(narrow) for node, edge in self._edges.items()}

        def kernel(node: Node, args: Any, kwargs: Any) -> Any:
            if node in self._quantizes:
                return args[0]
            if node not in rounds:
                return NotImplemented
            if operand(node) in weights:
                return weights[operand(node)]
            if rounds[node]:
                return self._round(node, args, kwargs)
            return args[0].clone() if node in self._written else args[0]

        run = Eager(self._program, Semantics((kernel,)))
        return [run(batch) for batch in self._batches[:count]]

    def _round(self, dequantize: Node, args: Any, kwargs: Any) -> Tensor:
        if dequantize in self._rounded:
            return self._rounded[dequantize]
        codes = operand(dequantize).target(*args)  # type: ignore[operator]
        rounded = dequantize.target(codes, *args[1:], **kwargs)  # type: ignore[operator]
        if dequantize in self._constants:
            self._rounded[dequantize] = rounded
        return rounded
