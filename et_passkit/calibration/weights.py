"""The per-channel weights of a graph that has been converted, and not yet folded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine.forks import store
from et_passkit.engine.ops import arguments, operand, spelling
from et_passkit.engine.program import Program
from et_passkit.quantization.layers import is_dequantize, is_qdq, is_quantize


@dataclass(frozen=True)
class Rounded:
    """A weight as whole numbers, and the step of each output channel, or of each of its groups."""

    codes: Tensor
    steps: Tensor

    @classmethod
    def of(cls, values: Tensor, steps: Tensor) -> Rounded:
        """For values that are multiples of their steps."""
        codes = (values.reshape(*steps.shape, -1) / steps[..., None]).round()
        return cls(codes.view(values.shape).to(torch.int16), steps)

    @property
    def values(self) -> Tensor:
        by_step = self.codes.reshape(*self.steps.shape, -1) * self.steps[..., None]
        return by_step.view(self.codes.shape)


@dataclass(frozen=True, eq=False)
class Weight:
    """The stored weight of one linear layer or convolution, with a scale for each output channel,
    or for each group of its weights. Then ``steps`` has a row for each channel.

    Attributes:
        quantize: The node that rounds it.
        values: The weight in float, as it was before any pass rounded it.
    """

    program: Program
    layer: Node
    quantize: Node
    values: Tensor
    _bias_quantize: Node | None

    @property
    def name(self) -> str:
        return str(operand(self.quantize).target)

    @property
    def bias(self) -> Tensor | None:
        """In float, if the layer has a stored one of its own."""
        return None if self._bias is None else self.program.stored(self._bias).detach()

    @property
    def bias_steps(self) -> Tensor | None:
        """If the bias is quantized, which is on a scale that follows the weight's."""
        return self._scales(self._bias_quantize) if self._bias_quantize else None

    @property
    def rounded(self) -> Tensor:
        """What the layer multiplies by, as the graph now stands."""
        found = self.program.constant(operand(self.layer, 1))
        assert found is not None
        return found

    @property
    def steps(self) -> Tensor:
        return self._scales(self.quantize).float()

    @property
    def largest_code(self) -> int:
        args = arguments(self.quantize)
        return min(args["quant_max"], -args["quant_min"])

    @property
    def is_grouped(self) -> bool:
        return self.steps.dim() > 1

    @property
    def code_range(self) -> tuple[int, int]:
        """Groups have steps that make use of the one more negative code."""
        least = arguments(self.quantize)["quant_min"] if self.is_grouped else -self.largest_code
        return least, self.largest_code

    def steps_for(self, levels: int) -> Tensor:
        """Those with which no code is larger than ``levels``."""
        return self.steps * max(self.largest_code / levels, 1)

    def set_steps(self, steps: Tensor) -> None:
        """The weight gets these very steps, since another method may have to store the same."""
        scales = {self.quantize: steps}
        if self._bias_quantize:
            scales[self._bias_quantize] = self._scales(self._bias_quantize) * (steps / self.steps)
        for quantize, new in scales.items():
            store(self.program, arguments(quantize)["scales"], new.to(self._scales(quantize).dtype))

    def set_rounded(self, rounded: Rounded) -> None:
        self.set_steps(rounded.steps)
        store(self.program, operand(self.quantize), rounded.values.to(self.values).contiguous())

    def set_bias(self, bias: Tensor) -> None:
        """For a layer whose `bias` is not None."""
        assert self._bias is not None
        store(self.program, self._bias, bias.to(self.program.stored(self._bias).dtype))

    @property
    def _bias(self) -> Node | None:
        return stored_bias(self.layer, self.program)

    def _scales(self, quantize: Node) -> Tensor:
        return self.program.stored(arguments(quantize)["scales"])


def weights_of(program: Program, floats: Mapping[str, Tensor] | None = None) -> Iterator[Weight]:
    """Those that can be rounded anew. ``floats`` has the first values of changed ones."""
    for layer in program.find({"linear", "convolution"}):
        args = arguments(layer)
        is_transposed = args.get("transposed", "transpose" in spelling(layer))
        if is_transposed or program.in_branch(layer):
            continue
        weight, bias = (_own_quantize(args[key], program) for key in ("weight", "bias"))
        if weight and (bias or args["bias"] is None or not is_dequantize(args["bias"])):
            stored = operand(weight)
            values = (floats or {}).get(str(stored.target), program.stored(stored))
            yield Weight(program, layer, weight, values.detach(), bias)


def stored_bias(layer: Node, program: Program) -> Node | None:
    """A layer's own bias in float, behind its rounding if it has any."""
    node = arguments(layer)["bias"]
    while node is not None and is_qdq(node) and len(node.users) == 1:
        node = operand(node)
    return node if node and not program.in_branch(layer) and is_own(node, program) else None


def _own_quantize(dequantize: Node | None, program: Program) -> Node | None:
    if dequantize is None or not is_dequantize(dequantize):
        return None
    quantize = operand(dequantize)
    if not (is_quantize(quantize) and "per_channel" in spelling(quantize)):
        return None
    args = arguments(quantize)
    is_private = len(quantize.users) == len(dequantize.users) == 1
    if not (is_private and is_own(operand(quantize), program)) or args.get("axis", 0) != 0:
        return None
    zero_points = args["zero_points"]
    return quantize if zero_points is None or not program.stored(zero_points).any() else None


def is_own(node: Node, program: Program) -> bool:
    """Whether it is stored, never changes, and has one reader."""
    if node.op != "get_attr" or node.target in program.mutated:
        return False
    return len(node.users) == len(program.graph.find_nodes(op="get_attr", target=node.target)) == 1
