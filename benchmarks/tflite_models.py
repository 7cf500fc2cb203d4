"""Read a small int8 ``.tflite`` file as a float, channels-first PyTorch module."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ethosu.vela.tflite_reader import read_tflite
from torch import Tensor, nn


class TFLiteModel(nn.Module):
    """It knows the seven kinds of layer that MLPerf Tiny has, and takes ReLU for any activation."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        (graph,) = read_tflite(str(file), 1, {}, [], []).subgraphs
        (first,), (last,) = graph.input_tensors, graph.output_tensors
        operators = [op for op in graph.get_all_ops() if op.inputs]
        self.layers = nn.ModuleList(map(_layer, operators))
        self.wiring = [
            ([x.name for x in op.inputs if x and x.values is None], op.outputs[0].name)
            for op in operators
        ]
        self.input, self.output = first.name, last.name
        batch, *pixels, channels = map(int, first.shape)
        self.input_shape = batch, channels, *pixels

    def forward(self, x: Tensor) -> Tensor:
        known = {self.input: x}
        for layer, (operands, result) in zip(self.layers, self.wiring, strict=True):
            first, *others = (known[name] for name in operands)
            known[result] = layer(sum(others, first))
        return known[self.output]


def _layer(op: Any) -> nn.Module:
    """An addition is the sum of its operands, which `forward` takes."""
    builders: dict[str, Callable[[], list[nn.Module]]] = {
        "Conv2DBias": lambda: _convolution(op, (3, 2, 0, 1)),
        "DepthwiseConv2DBias": lambda: _convolution(op, (2, 3, 0, 1)),
        "FullyConnected": lambda: _linear(op),
        "AvgPool": lambda: [nn.AdaptiveAvgPool2d(1)],
        "Reshape": lambda: [nn.Flatten()],
        "Softmax": lambda: [nn.Softmax(-1)],
        "Add": list,
    }
    return nn.Sequential(*builders[op.type.name](), *[nn.ReLU()] * bool(op.activation))


def _linear(op: Any) -> list[nn.Module]:
    weight = _dequantized(op.weights, (1, 0))
    return [_with_parameters(nn.Linear(weight.shape[1], len(weight)), weight, op)]


def _convolution(op: Any, axes: tuple[int, ...]) -> list[nn.Module]:
    """TensorFlow puts an odd pixel of padding at the end, which takes a layer of its own."""
    weight = _dequantized(op.weights, axes)
    kernel, stride = np.array(weight.shape[2:]), np.array(op.attrs["strides"][1:3])
    spanned = (np.array(op.ofm.shape[1:3]) - 1) * stride + kernel
    padding = (spanned - op.ifm.shape[1:3]).clip(min=0)
    (top, left), (bottom, right) = (padding // 2).tolist(), (padding - padding // 2).tolist()
    is_even, channels = (top, left) == (bottom, right), int(op.ifm.shape[3])
    layer = nn.Conv2d(
        *(channels, len(weight), kernel.tolist(), stride.tolist()),
        padding=(top, left) if is_even else 0,
        groups=channels // weight.shape[1],
    )
    pad = [] if is_even else [nn.ZeroPad2d((left, right, top, bottom))]
    return [*pad, _with_parameters(layer, weight, op)]


def _with_parameters(layer: nn.Module, weight: Tensor, op: Any) -> nn.Module:
    layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(_dequantized(op.bias, (0,)))
    return layer


def _dequantized(tensor: Any, axes: tuple[int, ...]) -> Tensor:
    """``axes`` bring the output channels, which have a scale each, to the front."""
    codes = torch.tensor(tensor.values.transpose(axes).astype(np.float64))
    scales = torch.tensor(np.array(tensor.quantization.scale_f32), dtype=torch.float64)
    return (codes * scales.view(-1, *[1] * (codes.dim() - 1))).float().contiguous()
