"""``xnnpack.guard_copies``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, op_name, operand, value


class GuardCopies(Rewrite[Node]):
    """XNNPACK drops each clone, and then fails on a value that leaves the delegate twice.

    return y, clone(y)  ->  return y, y * 1
    """

    anchors = ("clone",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Node | None:
        source = _copied(node)[-1]
        if op_name(source) == "dequantize" or not value(node).is_floating_point():
            return None
        results = [chain for chain in map(_copied, program.outputs()) if chain[-1] is source]
        return node if 0 < sum(node in chain for chain in results) < len(results) else None

    def replace(self, node: Node, edit: Editor) -> None:
        one = torch.ones([1] * value(node).dim(), dtype=value(node).dtype)
        edit.substitute(node, edit.emit(lambda x: x * one, operand(node)))


def _copied(node: Node) -> list[Node]:
    """A value, and those of which it is a copy in any storage order."""
    is_copy = op_name(node) in ("clone", "to") and value(node).dtype == value(operand(node)).dtype
    return [node, *_copied(operand(node))] if is_copy else [node]
