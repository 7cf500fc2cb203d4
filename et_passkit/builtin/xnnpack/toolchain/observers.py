"""Observers that round as XNNPACK's dynamic kernels do, and write their own q/dq nodes."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization import pt2e

from et_passkit.calibration.groups import group_steps
from et_passkit.engine import operand

GROUP = 32
"""Weights with one scale. XNNPACK's kernels take multiples of this."""
LEAST_CODE, LARGEST_CODE = -8, 7

_OPS = torch.ops.quantized_decomposed


class RowObserver(pt2e.PlaceholderObserver):
    """A scale for each row, on each call. With one for all, a loud token would drown the others."""

    def convert(self, module: GraphModule, node: Node) -> None:
        """Layers that share a quantize would end their delegate, as the partitioner merges."""
        graph, limits = module.graph, (-128, 127, torch.int8)
        for reader in list(node.users):
            with graph.inserting_before(reader):
                choose = _OPS.choose_qparams_per_token_asymmetric.default
                chosen = graph.call_function(choose, (operand(node), torch.int8))
                scales = [graph.call_function(operator.getitem, (chosen, k)) for k in range(2)]
                ops = _OPS.quantize_per_token, _OPS.dequantize_per_token
                reader.replace_input_with(node, _rounded(operand(node), *ops, *scales, *limits))
        graph.erase_node(node)


class GroupObserver(pt2e.PlaceholderObserver):
    """Four bits, with a scale for each group of a row: the one with the least squared error."""

    def forward(self, x: Tensor) -> Tensor:
        self._weight = x.detach()
        return x

    def convert(self, module: GraphModule, node: Node) -> None:
        graph, steps = module.graph, group_steps(self._weight, GROUP, (LEAST_CODE, LARGEST_CODE))
        scaling = {
            f"{node.name}_scales": steps,
            f"{node.name}_zeros": steps.new_zeros(steps.shape).char(),
        }
        for name, tensor in scaling.items():
            module.register_buffer(name, tensor)
        ops = _OPS.quantize_per_channel_group, _OPS.dequantize_per_channel_group
        with graph.inserting_before(node):
            arguments = *map(graph.get_attr, scaling), LEAST_CODE, LARGEST_CODE, torch.int8, GROUP
            node.replace_all_uses_with(_rounded(operand(node), *ops, *arguments))
        graph.erase_node(node)


def _rounded(source: Node, quantize: Any, dequantize: Any, *arguments: Any) -> Node:
    codes = source.graph.call_function(quantize.default, (source, *arguments))
    return source.graph.call_function(dequantize.default, (codes, *arguments, torch.float32))
