"""``arm.wide_softmax``"""

from __future__ import annotations

import math

from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, require
from et_passkit_arm.expand_softmax import (
    require_plain_softmax,
    row_maxima,
    scores_shape,
    substitute_softmax,
)
from et_passkit_arm.limits import BRICK_DEPTH, MAX_WINDOW, SOFTMAX_LEAK
from et_passkit_arm.storage import require_static_float32

_DEPTH = 16.0  # Below a row's largest score. What lies deeper is far less than a step of 16 bits.


class WideSoftmax(Rewrite[Node]):
    """A 16-bit table has 512 straight pieces over its input's range, so the range must be short.

        exp(s - max(s))  ->  exp(max(s - max(s), -16))
        1 / t            ->  1 / min(t, k) * k / max(t, k), where k * k is the length of a row

    Masked scores would stretch the first table, and flat rows the second.
    """

    anchors = ("softmax", "scaled_dot_product_attention")
    verb = "widened"

    def match(self, node: Node, program: Program) -> Node | None:
        require_static_float32(node, *node.all_input_nodes[:2])
        return node if scores_shape(node) else None

    def check(self, node: Node, program: Program) -> None:
        length = scores_shape(node)[-1]
        require(length * math.exp(-_DEPTH) <= SOFTMAX_LEAK, f"a row of {length} would leak")
        require_plain_softmax(node, program)

    def replace(self, node: Node, edit: Editor) -> None:
        substitute_softmax(node, edit, _softmax)


def _softmax(scores: Tensor) -> Tensor:
    length = scores.shape[-1]
    pools = scores.dim() > 1 and scores.shape[-2] >= BRICK_DEPTH and 1 < length <= MAX_WINDOW
    largest = row_maxima(scores) if pools else scores.amax(-1, keepdim=True)
    # A clamp keeps its input's scale. The product after it gets a new one.
    powers = ((scores + largest * -1.0).clamp(min=-_DEPTH) * 1.0).exp()
    total, k = powers.sum(-1, keepdim=True), math.sqrt(length)
    low, high = (part * (1 / k) for part in (total.clamp(max=k), total.clamp(min=k)))
    return powers * (low.reciprocal() * high.reciprocal() * (1 / k))
