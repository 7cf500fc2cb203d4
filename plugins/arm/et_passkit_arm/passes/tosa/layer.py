"""An int8 convolution with its rescale, as plain data that can be respelled and put back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Editor, Program, is_static, only_user, op_name, operand, shape
from et_passkit_arm.passes.tosa import nodes

_ACTIVATIONS = ("tosa.CLAMP", "tosa.TABLE")


@dataclass(frozen=True, eq=False)
class Layer:
    """Two spellings of a layer read the same bytes and write the same bytes.

    Attributes:
        image: The batch, height, width and channels as which the input is read.
        weight: Output channels, height, width, and input channels: one if it is depthwise.
        pad: Top, bottom, left and right. The second and the last crop if they are negative.
    """

    image: tuple[int, ...]
    weight: Tensor
    bias: Tensor
    scales: tuple[float, ...]
    stride: tuple[int, ...]
    pad: tuple[int, ...]
    dilation: tuple[int, ...]
    is_depthwise: bool

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.weight.shape[1:3])

    @property
    def result(self) -> tuple[int, ...]:
        def windows(axis: int) -> int:
            padded = self.image[axis + 1] + sum(self.pad[2 * axis : 2 * axis + 2])
            span = (self.kernel[axis] - 1) * self.dilation[axis] + 1
            return (padded - span) // self.stride[axis] + 1

        return self.image[0], windows(0), windows(1), len(self.weight)

    @property
    def read(self) -> tuple[int, ...]:
        """The image without what is cropped."""
        batch, height, width, channels = self.image
        return batch, height + min(self.pad[1], 0), width + min(self.pad[3], 0), channels

    @property
    def operator(self) -> str:
        return "DEPTHWISE_CONV2D" if self.is_depthwise else "CONV2D"

    @property
    def stored_weight(self) -> Tensor:
        """In the order that TOSA wants."""
        if not self.is_depthwise:
            return self.weight
        return self.weight[..., 0].permute(1, 2, 0).unflatten(2, (self.image[3], -1))

    @property
    def settings(self) -> tuple[list[int], list[int], list[int]]:
        return list(self.stride), [max(side, 0) for side in self.pad], list(self.dilation)


@dataclass(frozen=True)
class Site:
    """Where a layer stands. ``tail`` is its rescale and the activations that Vela fuses with it."""

    layer: Layer
    source: Node
    convolution: Node
    tail: list[Node]

    @classmethod
    def at(cls, node: Node, program: Program) -> Site | None:
        args: Any = node.args
        source, rescale = operand(node), only_user(node)
        if rescale is None or op_name(rescale) != "tosa.RESCALE" or program.in_branch(node):
            return None
        if not nodes.is_int8_layer(node, program):
            return None
        weight, bias = nodes.parameters(node, program)
        pad, is_depthwise = list(args[4]), op_name(node) == nodes.DEPTHWISE
        if _is_crop(source, pad):
            whole = operand(source)
            for axis in (1, 2):
                pad[2 * axis - 1] += shape(source)[axis] - shape(whole)[axis]
            source = whole
        tail = [rescale]
        while (user := only_user(tail[-1])) and op_name(user) in _ACTIVATIONS:
            tail.append(user)
        if is_depthwise:
            weight = weight.flatten(2).permute(2, 0, 1)[..., None]
        scales = nodes.scales_of(rescale)
        layer = Layer(
            *(shape(source), weight, bias),
            scales=tuple(scales) * (len(weight) // len(scales)),
            stride=tuple(args[3]),
            pad=tuple(pad),
            dilation=tuple(args[5]),
            is_depthwise=is_depthwise,
        )
        return cls(layer, source, node, tail)

    def respell(self, layer: Layer, edit: Editor) -> None:
        source, old = self.source, self.convolution
        if shape(source) != layer.image and op_name(source) == "tosa.RESHAPE":
            source = operand(source)
        image = nodes.cropped(edit, nodes.reshaped(edit, source, layer.image), layer.read)
        weight, bias = old.args[1:3]
        if layer.weight is not self.layer.weight:
            weight = edit.constant(layer.stored_weight, "weight", sources=())
        if layer.bias is not self.layer.bias:
            bias = edit.constant(layer.bias, "bias", sources=())
        result = nodes.call(edit, layer.operator, image, weight, bias, *layer.settings)
        nodes.quantized_like(edit, result, old)
        edit = edit.before(self.tail[-1])
        for node in self.tail:
            scales = {2: list(layer.scales)} if node is self.tail[0] else {}
            result = nodes.call_again(edit, node, {0: result, **scales})
        edit.replace(self.tail[-1], nodes.reshaped(edit, result, shape(self.tail[-1])))


def _is_crop(node: Node, pad: list[int]) -> bool:
    """TOSA's windows must end with the padded image, so the backend slices off what is left."""
    if op_name(node) != "tosa.SLICE" or any(nodes.sizes_at(node, 1)):
        return False
    whole, part = shape(operand(node)), shape(node)
    if not is_static(*whole) or (whole[0], whole[3]) != (part[0], part[3]):
        return False
    return all(whole[axis] == part[axis] or not pad[2 * axis - 1] for axis in (1, 2))
