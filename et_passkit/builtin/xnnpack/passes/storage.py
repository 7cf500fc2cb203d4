"""Which tensors XNNPACK stores channels-last."""

from __future__ import annotations

from collections.abc import Collection

from torch.fx import Node

from et_passkit.engine import is_tensor, op_name, shape, value

# The operators whose results XNNPACK stores channels-last, and those before which it turns back.
_CHANNELS_LAST = {"convolution", "upsample_bilinear2d", "mean", "amax", "max", "prelu"}
_CHANNELS_LAST |= {"max_pool2d", "max_pool2d_with_indices", "avg_pool2d", "adaptive_avg_pool2d"}
_CHANNELS_LAST |= {"batch_norm"}  # One that is not folded becomes a depthwise convolution.
_ROW_MAJOR = {"view", "linear", "matmul", "unsqueeze", "squeeze"}
TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def needs_channels_last(node: Node) -> bool:
    return op_name(node) in _CHANNELS_LAST


def may_be_channels_last(start: Node, ending_at: Collection[str] = ()) -> bool:
    """The search does not look behind the operators in ``ending_at``."""
    found, pending, ends = {start}, [start], _ROW_MAJOR.union(ending_at)
    while pending:
        node = pending.pop()
        if is_tensor(node) and (len(shape(node)) != 4 or op_name(node) in ends):
            continue
        is_input = node.op == "placeholder" and is_tensor(node)
        if op_name(node) in _CHANNELS_LAST or (is_input and value(node).stride(-1) != 1):
            return True
        pending += set(node.all_input_nodes) - found
        found.update(node.all_input_nodes)
    return False
