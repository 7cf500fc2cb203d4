"""Make and read the nodes of the backend's TOSA dialect. Images are channels-last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import executorch.backends.arm.tosa.dialect  # noqa: F401  It registers the operators.
import torch
from executorch.backends.arm.tosa.mapping import TosaSpecialDtype
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Editor, Program, is_static, operand, shape, value
from et_passkit_arm import patches

_TOSA = patches.OPERATORS.load().backend.tosa
CONVOLUTIONS = DENSE, DEPTHWISE = ("tosa.CONV2D", "tosa.DEPTHWISE_CONV2D")
_SPECIAL_DTYPE = TosaSpecialDtype.meta_key()
_SERIALISED = ("input_qparams", "output_qparams", _SPECIAL_DTYPE)


def call(edit: Editor, name: str, *args: Any, **kwargs: Any) -> Node:
    return edit.call(getattr(_TOSA, name).default, *args, **kwargs)


def call_again(edit: Editor, node: Node, changes: dict[int, Any]) -> Node:
    """A node with other arguments at some positions, and the annotations that are serialised."""
    args = [changes.get(position, argument) for position, argument in enumerate(node.args)]
    target: Any = node.target
    return annotated_like(edit, edit.call(target, *args, **node.kwargs), node)


def annotated_like(edit: Editor, new: Node, old: Node) -> Node:
    for key in old.meta.keys() & _SERIALISED:
        edit.annotate(new, key, old.meta[key])
    return new


def shape_node(edit: Editor, sizes: Sequence[int]) -> Node:
    node = call(edit, "CONST_SHAPE", list(sizes))
    edit.annotate(node, _SPECIAL_DTYPE, TosaSpecialDtype.SHAPE)
    return node


def sizes_at(node: Node, position: int) -> list[int]:
    """An argument that is a shape."""
    sizes: Any = operand(node, position).args[0]
    return list(sizes)


def reshaped(edit: Editor, node: Node, sizes: Sequence[int]) -> Node:
    if shape(node) == tuple(sizes):
        return node
    return call(edit, "RESHAPE", node, shape_node(edit, sizes))


def cropped(edit: Editor, node: Node, sizes: Sequence[int]) -> Node:
    """The first ``sizes`` elements along each axis."""
    if shape(node) == tuple(sizes):
        return node
    return call(edit, "SLICE", node, shape_node(edit, [0] * len(sizes)), shape_node(edit, sizes))


def input_zero_point(convolution: Node) -> int:
    """The serialiser reads it from an annotation. A float convolution has none."""
    qparams = (convolution.meta.get("input_qparams") or {}).get(0)
    return qparams.zp if qparams else 0


def scales_of(rescale: Node) -> list[float]:
    """One for all channels, or one for each."""
    scales: Any = rescale.args[2]
    return list(scales)


def is_int8_layer(convolution: Node, program: Program) -> bool:
    """With static sizes, and stored weights that are symmetric."""
    source, qparams = operand(convolution), (convolution.meta.get("input_qparams") or {}).get(1)
    return (
        value(source).dtype == torch.int8
        and is_static(*shape(source), *shape(convolution))
        and all(program.constant(operand(convolution, k)) is not None for k in (1, 2))
        and qparams is not None
        and not torch.tensor(qparams.zp).any()
    )


def parameters(layer: Node, program: Program) -> tuple[Tensor, Tensor]:
    """The weight and the bias of a node that `is_int8_layer`."""
    weight, bias = (program.constant(operand(layer, k)) for k in (1, 2))
    assert weight is not None and bias is not None
    return weight, bias.expand(shape(layer)[-1])


def with_parameters(edit: Editor, layer: Node, source: Node, weight: Tensor, bias: Tensor) -> Node:
    stored = (
        edit.constant(x, name, sources=()) for x, name in ((weight, "weight"), (bias, "bias"))
    )
    return quantized_like(edit, call_again(edit, layer, dict(enumerate((source, *stored)))), layer)


def quantized_like(edit: Editor, new: Node, old: Node) -> Node:
    """Of a weight, the serialiser reads only the zero point, which must not count old channels."""
    codes, weight = (old.meta["input_qparams"][k] for k in (0, 1))
    symmetric = weight._replace(scale=1.0, zp=0, per_channel=False)
    edit.annotate(new, "input_qparams", {0: codes, 1: symmetric})
    return new
