"""``arm.expand_softmax``"""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, op_name, require, shape
from et_passkit_arm.storage import MAX_WINDOW, require_plain

aten = torch.ops.aten
_FEWEST_ROWS = 16


class ExpandSoftmax(Rewrite[Node]):
    """A maximum along the innermost axis uses one lane of the NPU. Across pixels it uses all.

        softmax(s)  ->  e / sum(e), where e = exp(s + -max_pool2d(s with its rows as channels))

    Attention without a mask is opened up, so that its softmax gets the same treatment.
    """

    anchors = ("softmax", "scaled_dot_product_attention")
    verb = "expanded"

    def match(self, node: Node, program: Program) -> Node | None:
        sizes = _scores(node)
        require_plain(node, *node.all_input_nodes[:2])
        return node if len(sizes) > 1 and sizes[-2] >= _FEWEST_ROWS else None

    def check(self, node: Node, program: Program) -> None:
        args, sizes = arguments(node), _scores(node)
        require(1 < sizes[-1] <= MAX_WINDOW, f"a row of {sizes[-1]} is no window for the chip")
        if op_name(node) == "softmax":
            require(args["dim"] % len(sizes) == len(sizes) - 1, "it is not along the last dim")
        else:
            require(
                not args["is_causal"] and _hides_nothing(args["attn_mask"], program), "it is masked"
            )
            require(not args["dropout_p"], "it drops out")
            require(not args["enable_gqa"], "its heads share keys")

    def replace(self, node: Node, edit: Editor) -> None:
        args = arguments(node)
        if op_name(node) == "softmax":
            result = _softmax(edit, args["input"])
        else:
            scale = (
                1 / math.sqrt(shape(args["query"])[-1]) if args["scale"] is None else args["scale"]
            )
            query = edit.call(aten.mul.Tensor, args["query"], scale)
            keys = edit.call(aten.transpose.int, args["key"], -2, -1)
            weights = _softmax(edit, edit.call(aten.matmul.default, query, keys))
            result = edit.call(aten.matmul.default, weights, args["value"])
        edit.replace(node, edit.strided_like(result, node))


def _scores(node: Node) -> tuple[int, ...]:
    """The shape that the softmax works on."""
    if op_name(node) == "softmax":
        return shape(node)
    return (*shape(node)[:-1], shape(arguments(node)["key"])[-2])


def _hides_nothing(mask: Node | None, program: Program) -> bool:
    if mask is None:
        return True
    known = program.constant(mask)
    return known is not None and bool(known.all() if known.dtype == torch.bool else not known.any())


def _softmax(edit: Editor, scores: Node) -> Node:
    *outer, rows, columns = shape(scores)
    image = edit.permute(edit.reshape(scores, [1, -1, rows, columns]), [0, 2, 1, 3])
    largest = edit.call(aten.max_pool2d.default, image, [1, columns], [1, 1])
    largest = edit.reshape(edit.permute(largest, [0, 2, 1, 3]), [*outer, rows, 1])
    # A subtraction of two values on one grid takes four passes in 32 bits; this sum takes one.
    shifted = edit.call(aten.add.Tensor, scores, edit.call(aten.mul.Tensor, largest, -1.0))
    powers = edit.call(aten.exp.default, shifted)
    total = edit.call(aten.sum.dim_IntList, powers, [-1], True)
    return edit.call(aten.mul.Tensor, powers, edit.call(aten.reciprocal.default, total))
