"""``arm.wide_softmax``"""

from __future__ import annotations

import math

from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite
from et_passkit_arm.passes.pre_quant.expand_softmax import (
    require_plain_softmax,
    row_maxima,
    scores_shape,
    substitute_softmax,
)
from et_passkit_arm.planning.limits import BRICK_DEPTH, MAX_WINDOW
from et_passkit_arm.storage import require_static_float32

_DEPTH = 16.0  # Below a row's largest score. What lies deeper is far less than a step of 16 bits.


class WideSoftmax(Rewrite[Node]):
    """A 16-bit table has 512 straight pieces over its input's range, so the range must be short.

        exp(d)  ->  exp(max(d, -16)) * exp(min(d + 16, 0)), where d = s - max(s)
        1 / t   ->  1 / min(t, k) * k / max(t, k), where k * k is the length of a row

    Masked scores would stretch the first table, and flat rows the second. The table that is still
    long only ever applies to values that round to zero.
    """

    anchors = ("softmax", "scaled_dot_product_attention")
    verb = "widened"

    def match(self, node: Node, program: Program) -> Node | None:
        require_static_float32(node, *node.all_input_nodes[:2])
        return node if scores_shape(node) else None

    def check(self, node: Node, program: Program) -> None:
        require_plain_softmax(node, program)

    def replace(self, node: Node, edit: Editor) -> None:
        substitute_softmax(node, edit, _softmax)


def _softmax(scores: Tensor) -> Tensor:
    length = scores.shape[-1]
    pools = scores.dim() > 1 and scores.shape[-2] >= BRICK_DEPTH and 1 < length <= MAX_WINDOW
    largest = row_maxima(scores) if pools else scores.amax(-1, keepdim=True)
    shift = largest * -1.0
    # A clamp keeps its input's scale, and the product after it gets a new one. With a sum of its
    # own, each chain up to the table is one operation for Vela.
    near = ((scores + shift).clamp(min=-_DEPTH) * 1.0).exp()
    powers = near * ((scores + (shift + _DEPTH)).clamp(max=0.0) * 1.0).exp()
    total, k = powers.sum(-1, keepdim=True), math.sqrt(length)
    low, high = (part * (1 / k) for part in (total.clamp(max=k), total.clamp(min=k)))
    return powers * (low.reciprocal() * high.reciprocal() * (1 / k))
