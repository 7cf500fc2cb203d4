"""How the NPU stores tensors: channels innermost, so that some reshapes cost nothing."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import (
    inverse_permutation,
    is_pointwise,
    is_static,
    is_tensor,
    op_name,
    permutation_of,
    require,
    same_shape,
    shape,
    value,
)

_IMAGE_OPERATORS = frozenset(
    "convolution max_pool1d max_pool2d avg_pool2d adaptive_avg_pool2d upsample_nearest2d "
    "upsample_bilinear2d pixel_shuffle pixel_unshuffle".split()
)
_KEEP_AXES = frozenset("batch_norm prelu dropout clone alias pad slice cat".split())


def require_static_float32(*nodes: Node) -> None:
    """Refuse what never reaches Vela as int8, since the rewrites are for speed there."""
    for node in nodes:
        require(is_static(*shape(node)), "Vela needs static sizes")
        require(value(node).dtype == torch.float32, "it is not float32")
        require(value(node).numel(), "it is empty")


def channel_axis(node: Node) -> int:
    """The axis that will probably lie innermost, going by the operator that made the value."""
    axes = list(range(len(shape(node))))  # For each axis of `node`, the original one.
    while op_name(node) not in _IMAGE_OPERATORS:
        name = op_name(node)
        sources = [source for source in node.all_input_nodes if is_tensor(source)]
        if is_pointwise(node):
            sources = [source for source in sources if same_shape(shape(source), shape(node))]
        elif order := permutation_of(node):
            axes = [axes[axis] for axis in inverse_permutation(order)]
        elif name in ("view", "flatten") and same_shape(shape(node)[:2], shape(sources[0])[:2]):
            return axes[1 if len(axes) > 1 and channel_axis(sources[0]) == 1 else -1]
        elif name not in _KEEP_AXES:
            return axes[-1]
        if not sources:
            return axes[-1]
        node = sources[0]
    return axes[1]


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, *range(2, x.dim()), 1)


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, x.dim() - 1, *range(1, x.dim() - 1))


def reinterpret(x: Tensor, *sizes: int) -> Tensor:
    """The same bytes as an image of other spatial sizes. The channels take up the difference."""
    return channels_first(channels_last(x).reshape(len(x), *sizes, -1))
