"""``arm.drop_empty_masks``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments


class DropEmptyMasks(Rewrite[Node]):
    """transformers builds a mask even where nothing is hidden, and the U55 leaves that to the CPU.

    attention(q, k, v, mask=all_true)  ->  attention(q, k, v)
    """

    anchors = ("scaled_dot_product_attention",)

    def match(self, node: Node, program: Program) -> Node | None:
        mask = arguments(node)["attn_mask"]
        return node if mask is not None and hides_nothing(mask, program) else None

    def replace(self, attention: Node, edit: Editor) -> None:
        edit.substitute(attention, edit.call_like(attention, attn_mask=None))


def hides_nothing(mask: Node | None, program: Program) -> bool:
    if mask is None:
        return True
    # A stored float of zeros is a bias that has yet to be trained.
    is_weight = program.state_name(mask) is not None and program.stored(mask).requires_grad
    known = None if is_weight else program.constant(mask)
    return known is not None and bool(known.all() if known.dtype == torch.bool else not known.any())
