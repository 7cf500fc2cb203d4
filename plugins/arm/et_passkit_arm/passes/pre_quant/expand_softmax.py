"""``arm.expand_softmax``"""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    normalize_axis,
    op_name,
    require,
    shape,
)
from et_passkit_arm.passes.pre_quant.drop_empty_masks import hides_nothing
from et_passkit_arm.planning.limits import BRICK_DEPTH, MAX_WINDOW
from et_passkit_arm.storage import require_static_float32


class ExpandSoftmax(Rewrite[Node]):
    """A maximum along the innermost axis uses one lane of the NPU. Across pixels it uses all.

        softmax(s)  ->  e / sum(e), where e = exp(s + -max_pool2d(s with its rows as channels))

    Attention without a mask is opened up, so that its softmax gets the same treatment.
    """

    anchors = ("softmax", "scaled_dot_product_attention")
    verb = "expanded"

    def match(self, node: Node, program: Program) -> Node | None:
        sizes = scores_shape(node)
        require_static_float32(node, *node.all_input_nodes[:2])
        # The rows become channels, and fewer than a brick of those gain nothing.
        return node if len(sizes) > 1 and sizes[-2] >= BRICK_DEPTH else None

    def check(self, node: Node, program: Program) -> None:
        length = scores_shape(node)[-1]
        require(1 < length <= MAX_WINDOW, f"a row of {length} is no window for the chip")
        require_plain_softmax(node, program)

    def replace(self, node: Node, edit: Editor) -> None:
        substitute_softmax(node, edit, _softmax)


def require_plain_softmax(node: Node, program: Program) -> None:
    args, sizes = arguments(node), scores_shape(node)
    if op_name(node) == "softmax":
        require(
            normalize_axis(args["dim"], len(sizes)) == len(sizes) - 1,
            "it is not along the last dim",
        )
    else:
        require(not args["is_causal"] and hides_nothing(args["attn_mask"], program), "it is masked")
        require(not args["dropout_p"], "it drops out")
        require(not args["enable_gqa"], "its heads share keys")


def substitute_softmax(node: Node, edit: Editor, softmax: Callable[[Tensor], Tensor]) -> None:
    """Compute a softmax, or the one inside an attention, in another way."""
    args = arguments(node)

    def attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
        return softmax(query * scale @ key.transpose(-2, -1)) @ value

    if op_name(node) == "softmax":
        result = edit.emit(softmax, args["input"])
    else:
        result = edit.emit(attention, *(args[k] for k in ("query", "key", "value", "scale")))
    edit.substitute(node, result)


def scores_shape(node: Node) -> tuple[int, ...]:
    """The shape that the softmax works on."""
    if op_name(node) == "softmax":
        return shape(node)
    return (*shape(node)[:-1], shape(arguments(node)["key"])[-2])


def row_maxima(scores: Tensor) -> Tensor:
    *outer, rows, columns = scores.shape
    image = scores.reshape(1, -1, rows, columns).permute(0, 2, 1, 3)
    largest = functional.max_pool2d(image, (1, columns), stride=(1, 1))
    return largest.permute(0, 2, 1, 3).reshape(*outer, rows, 1)


def _softmax(scores: Tensor) -> Tensor:
    # Subtracting two values of one scale takes four passes in 32 bits; this sum takes one.
    powers = (scores + row_maxima(scores) * -1.0).exp()
    return powers * powers.sum(-1, keepdim=True).reciprocal()
