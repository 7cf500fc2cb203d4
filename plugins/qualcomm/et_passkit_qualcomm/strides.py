"""Give a replacement the memory order of what it replaces, which later views rely on."""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import Editor, same_shape, value


def laid_out_like(edit: Editor, new: Node, old: Node) -> Node:
    """``new``, copied if its strides differ. The backend drops the copy and merges the permutes."""
    wanted, actual = value(old), value(new)
    if same_shape(wanted.stride(), actual.stride()):
        return new
    if wanted.is_contiguous():
        return new if actual.is_contiguous() else edit.call(torch.ops.aten.contiguous.default, new)
    order = wanted.dim_order()
    packed = edit.call(torch.ops.aten.contiguous.default, edit.permute(new, order))
    return edit.permute(packed, inverse(order))


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    """The permutation that undoes one."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))
