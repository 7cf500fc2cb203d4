"""``xnnpack.rotate_features``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.builtin.xnnpack.passes.floats import is_plain_float
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    is_static,
    normalize_axis,
    only_user,
    op_name,
    operand,
    require,
    same_shape,
    shape,
)

_WIDEST = 256  # The product grows with the square. Heads are no wider.


@dataclass(frozen=True)
class Rotation:
    """``result`` is ``source @ matrix.T``."""

    source: Node
    result: Node
    matrix: Tensor


class RotateFeatures(Rewrite[Rotation]):
    """Rotary positions swap a head's features, with slices that would cut the delegate.

        cat([-x[..., 32:], x[..., :32]], -1)                  ->  linear(x, signed permutation)
        stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)   ->  likewise

    XNNPACK has no split, no slice with a step, and none of a tensor with a dynamic size.
    """

    anchors = ("cat",)
    verb = "delegated"

    def match(self, node: Node, program: Program) -> Rotation | None:
        args, result = arguments(node), node
        parts = args["tensors"]
        if len(parts) != 2 or normalize_axis(args["dim"], len(shape(node))) + 1 != len(shape(node)):
            return None
        is_interleaved = all(map(_adds_last_axis, parts))
        if is_interleaved:
            parts, result = list(map(operand, parts)), only_user(node) or node
            if op_name(result) != "view":
                return None
        (source, first), (other, second) = map(_selection, parts)
        if source is not other or first is None or second is None:
            return None
        matrix = torch.stack([first, second], 1) if is_interleaved else torch.cat([first, second])
        matrix = matrix.flatten(0, -2)
        is_rotation = same_shape(shape(result), shape(source)) and torch.equal(matrix, -matrix.T)
        return Rotation(source, result, matrix) if is_rotation else None

    def check(self, found: Rotation, program: Program) -> None:
        require(not program.in_branch(found.result), "a branch cannot own weights")

    def replace(self, found: Rotation, edit: Editor) -> None:
        here = edit.before(found.result)
        matrix = here.constant(found.matrix, "rotation", sources=())
        rotated = here.call(torch.ops.aten.linear.default, found.source, matrix)
        here.substitute(found.result, rotated)


def _adds_last_axis(node: Node) -> bool:
    is_view = op_name(node) in ("unsqueeze", "view")
    return is_view and same_shape(shape(node), [*shape(operand(node)), 1])


def _selection(node: Node) -> tuple[Node, Tensor | None]:
    """The value of which a node is some features or their negatives, and the matrix of that."""
    if op_name(node) == "neg":
        source, matrix = _selection(operand(node))
        return source, None if matrix is None else -matrix
    cut = operand(node) if op_name(node) == "getitem" else node
    if op_name(cut) not in ("slice", "split") or len(cut.all_input_nodes) > 1:
        return node, None
    source = operand(cut)
    *outer, width = shape(source)
    is_narrow = is_static(width) and width <= _WIDEST
    if not (is_narrow and arguments(cut)["dim"] in (-1, len(outer)) and is_plain_float(cut)):
        return node, None
    identity = torch.eye(width).view(*[1] * (len(outer) - 1), width, width) if outer else None
    if identity is None:
        return node, None
    found = cut.target(identity, *cut.args[1:], **cut.kwargs)  # type: ignore[operator]
    return source, (found if cut is node else found[node.args[1]]).reshape(width, -1).T
