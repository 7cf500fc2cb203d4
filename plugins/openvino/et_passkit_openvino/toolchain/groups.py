"""Four-bit weights as q/dq nodes, which the host can measure, explain and rank."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import PerChannelMinMaxObserver

from et_passkit.engine import operand, shape

GROUP = 32
"""Weights with one scale."""


class GroupObserver(PerChannelMinMaxObserver):
    """Each group of a row is a channel of a view, since OpenVINO has no quantize for groups."""

    def forward(self, weight: Tensor) -> Tensor:
        super().forward(weight.reshape(-1, GROUP))
        return weight

    def convert(self, module: GraphModule, node: Node) -> None:
        graph, weight, names = module.graph, operand(node), [f"{node.name}_{n}" for n in "sz"]
        for name, tensor in zip(names, self.calculate_qparams(), strict=True):
            module.register_buffer(name, tensor)
        ops, reshape = torch.ops.quantized_decomposed, torch.ops.aten.reshape.default
        with graph.inserting_before(node):
            limits = self.quant_min, self.quant_max, self.dtype
            scaling: list[Any] = [*map(graph.get_attr, names), 0, *limits]
            groups = graph.call_function(reshape, (weight, [-1, GROUP]))
            for op in (ops.quantize_per_channel, ops.dequantize_per_channel):
                groups = graph.call_function(op.default, (groups, *scaling))
            node.replace_all_uses_with(graph.call_function(reshape, (groups, [*shape(weight)])))
        graph.erase_node(node)
