"""Find groups that move whole channels or blocks of pixels, and put channels in another order."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Node

from et_passkit.engine import (
    Convolution,
    Editor,
    Movement,
    Program,
    is_tensor,
    movements_into,
    require,
    shape,
    value,
)

aten = torch.ops.aten
Order = tuple[int, ...]

LAST_STEPS = ("view", "flatten", "squeeze", "permute", "transpose", "cat")
"""The operators with which a hand-written rearrangement can end."""
_WHOLE = frozenset({"pixel_shuffle", "pixel_unshuffle", "channel_shuffle"})


def spelled_out(node: Node) -> Iterator[Movement]:
    """The movements into an image that use none of the operators which HTP has whole."""
    if is_tensor(node) and len(shape(node)) == 4:
        yield from (m for m in movements_into(node) if _WHOLE.isdisjoint(m.operators))


def shuffle_groups(order: Order) -> int | None:
    """``groups``, if ``x[:, order]`` is ``channel_shuffle(x, groups)`` and moves something."""
    size = order[1] if len(order) > 1 else 0
    if size < 2 or len(order) % size:
        return None
    shuffled = torch.arange(len(order)).view(-1, size).T.flatten()
    return len(order) // size if tuple(shuffled.tolist()) == order else None


def require_reorderable(order: Order, at: Node, program: Program) -> None:
    """Refuse unless `reorder` can be used at a node."""
    if order != tuple(sorted(order)):
        # The edge dialect has no channel_shuffle, and the backend cannot narrow a late index.
        require(not program.is_edge, "its channels need reordering, which is done before to_edge")
        owns_weights = not program.in_branch(at)
        require(owns_weights or shuffle_groups(order), "a branch cannot own its channel order")


def reorder(edit: Editor, x: Node, order: Order) -> Node:
    """``x[:, order]``"""
    if order == tuple(sorted(order)):
        return x
    if groups := shuffle_groups(order):
        return shuffle(edit, x, groups)
    return edit.call(aten.index_select.default, x, 1, edit.constant(torch.tensor(order), "order"))


def absorbing(node: Node | None, program: Program) -> Convolution | None:
    """The convolution at a node, if new weights can take over an order of its channels."""
    conv = Convolution.at(node) if node else None
    if conv is None or conv.groups != 1 or conv.transposed or program.is_quantized:
        return None
    weights = filter(None, (conv.weight, conv.bias))
    return conv if all(program.constant(weight) is not None for weight in weights) else None


def reordered(weight: Node, dim: int, order: Order, program: Program) -> torch.Tensor:
    values = program.constant(weight)
    assert values is not None
    return values.index_select(dim, torch.tensor(order))


def shuffle(edit: Editor, x: Node, groups: int) -> Node:
    """Of a channels-last input, torch's kernel keeps the strides while export says it does not."""
    planar = x if value(x).is_contiguous() else edit.call(aten.contiguous.default, x)
    return edit.call(aten.channel_shuffle.default, planar, groups)
