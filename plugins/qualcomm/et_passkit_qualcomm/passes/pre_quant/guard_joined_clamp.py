"""``qualcomm.guard_joined_clamp``"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import (
    MOVEMENTS,
    Editor,
    Program,
    Rewrite,
    op_name,
    operand,
    require,
    users,
    value,
)
from et_passkit_qualcomm.passes.pre_quant.guard_clamp import CLAMPS, Limits, limits_of

_KEEPING_THE_SCALE = MOVEMENTS - {"cat", "stack"} | {"max_pool2d"}


class GuardJoinedClamp(Rewrite[Limits]):
    """HTP drops a clamp if its scale ends at one of its limits. A `cat` may widen the other end.

        cat([relu6(y), x])  ->  cat([maximum(relu6(y), 0), x])

    The clamp then has a scale of its own, and the operator after it has that of the `cat`.
    """

    anchors = CLAMPS
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Limits | None:
        limits = limits_of(node)
        if limits is None or limits in ((0, math.inf), (-math.inf, math.inf)):
            return None
        peers = (peer for cat in _cats_after(node) for peer in cat.all_input_nodes)
        is_widened = any(limits_of(_source(peer)) != limits for peer in peers)
        return (node, *limits) if is_widened else None

    def check(self, limits: Limits, program: Program) -> None:
        require(not program.is_written(limits[0]), "its result is changed in place")

    def replace(self, limits: Limits, edit: Editor) -> None:
        node, low, high = limits
        again, end = (Tensor.maximum, low) if low > -math.inf else (Tensor.minimum, high)
        limit = torch.full([1] * value(node).dim(), end, dtype=value(node).dtype)
        readers = users(node)
        result = edit.before(node.next).emit(lambda x: again(x, limit), node)
        for reader in readers:
            reader.replace_input_with(node, result)


def _cats_after(node: Node) -> list[Node]:
    moves = (user for user in users(node) if op_name(user) in _KEEPING_THE_SCALE)
    cats = [user for user in users(node) if op_name(user) == "cat"]
    return cats + [cat for move in moves for cat in _cats_after(move)]


def _source(node: Node) -> Node:
    return _source(operand(node)) if op_name(node) in _KEEPING_THE_SCALE else node
