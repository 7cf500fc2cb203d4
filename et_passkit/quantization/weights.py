"""The per-channel weights of a graph that has been converted, and not yet folded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine.ops import arguments, operand, spelling
from et_passkit.engine.program import Program
from et_passkit.quantization.layers import is_dequantize, is_quantize

_LARGEST_BIAS = 2**30  # In steps. It leaves half of a 32-bit accumulator for the products.


@dataclass(frozen=True)
class Rounded:
    """A weight as whole numbers, and each output channel's step."""

    codes: Tensor
    steps: Tensor

    @property
    def values(self) -> Tensor:
        return self.codes * self.steps.view(-1, *[1] * (self.codes.dim() - 1))


@dataclass(frozen=True, eq=False)
class Weight:
    """The stored weight of one linear layer or convolution, with a scale for each output channel.

    Attributes:
        quantize: The node that rounds it.
        bias: The node that rounds the layer's bias, on a scale that follows the weight's.
    """

    program: Program
    layer: Node
    quantize: Node
    bias: Node | None

    @property
    def name(self) -> str:
        return str(operand(self.quantize).target)

    @property
    def values(self) -> Tensor:
        return self.program.stored(operand(self.quantize)).detach()

    @property
    def steps(self) -> Tensor:
        return self._scales(self.quantize).float()

    @property
    def largest_code(self) -> int:
        args = arguments(self.quantize)
        return min(args["quant_max"], -args["quant_min"])

    def steps_for(self, levels: int) -> Tensor:
        """Those with which no code is larger than ``levels``."""
        return self.steps * max(self.largest_code / levels, 1)

    def set_steps(self, steps: Tensor) -> None:
        factors = steps / self.steps
        for quantize in filter(None, (self.quantize, self.bias)):
            scales = self._scales(quantize)
            self._store(arguments(quantize)["scales"], (scales * factors).to(scales.dtype))

    def set_values(self, values: Tensor) -> None:
        self._store(operand(self.quantize), values.to(self.values.dtype))

    def fit_bias(self) -> None:
        """A channel with tiny weights has a tiny scale for its bias too, which may not reach it."""
        if self.bias is not None:
            codes = self.program.stored(operand(self.bias)).detach() / self._scales(self.bias)
            self.set_steps(self.steps * (codes.abs() / _LARGEST_BIAS).clamp(min=1))

    def _scales(self, quantize: Node) -> Tensor:
        return self.program.stored(arguments(quantize)["scales"])

    def _store(self, node: Node, tensor: Tensor) -> None:
        """In place of the old tensor, which copies of the module may share."""
        owner, _, name = str(node.target).rpartition(".")
        if isinstance(self.program.stored(node), torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        setattr(self.program.module.get_submodule(owner), name, tensor)


def weights_of(program: Program) -> Iterator[Weight]:
    """Those that can be rounded anew: symmetric, stored, and read by one layer alone."""
    for layer in program.find({"linear", "convolution"}):
        args = arguments(layer)
        is_transposed = args.get("transposed", "transpose" in spelling(layer))
        if is_transposed or program.in_branch(layer):
            continue
        weight, bias = (_own_quantize(args[key], program) for key in ("weight", "bias"))
        if weight and (bias or args["bias"] is None or not is_dequantize(args["bias"])):
            yield Weight(program, layer, weight, bias)


def _own_quantize(dequantize: Node | None, program: Program) -> Node | None:
    if dequantize is None or not is_dequantize(dequantize):
        return None
    quantize = operand(dequantize)
    if not (is_quantize(quantize) and spelling(quantize).endswith("per_channel")):
        return None
    stored, args = operand(quantize), arguments(quantize)
    if stored.op != "get_attr" or stored.target in program.mutated or args["axis"] != 0:
        return None
    reads = program.graph.find_nodes(op="get_attr", target=stored.target)
    is_private = all(len(node.users) == 1 for node in (stored, quantize, dequantize))
    zero_points = args["zero_points"]
    is_symmetric = zero_points is None or not program.stored(zero_points).any()
    return quantize if is_private and len(reads) == 1 and is_symmetric else None
