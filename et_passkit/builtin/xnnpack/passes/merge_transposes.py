"""``xnnpack.merge_transposes``"""

from __future__ import annotations

from torch.fx import Node

from et_passkit.builtin.xnnpack.passes.floats import is_plain_float
from et_passkit.builtin.xnnpack.passes.runs import (
    Merged,
    Transpose,
    chain_to,
    merged,
    sizes_of,
    view_sizes,
)
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    op_name,
    operand,
    permutation_of,
    same_size,
    shape,
    value,
)


class MergeTransposes(Rewrite[tuple[list[Node], Merged]]):
    """Each transpose is a pass over memory, and XNNPACK merges none across a view.

    x.permute(0, 2, 1, 3).view(1, 9, -1, 64).permute(0, 2, 1, 3)  ->  one permute, between views
    """

    anchors = ("view", "permute")
    verb = "merged"

    def match(self, node: Node, program: Program) -> tuple[list[Node], Merged] | None:
        chain = chain_to(node, _moves)
        steps = [Transpose(sizes_of(operand(n)), o) for n in chain if (o := permutation_of(n))]
        if not steps or (one := merged(steps)) is None:
            return None
        is_fewer = len(steps) > one.moves_values and view_sizes(node).count(-1) < 2
        return (chain, one) if is_fewer else None

    def replace(self, found: tuple[list[Node], Merged], edit: Editor) -> None:
        chain, one = found
        moved = operand(chain[0])
        if one.moves_values:
            moved = edit.permute(edit.reshape(moved, one.sizes), one.order)
        edit.replace(chain[-1], edit.reshape(moved, view_sizes(chain[-1])))


def _moves(node: Node) -> bool:
    if op_name(node) not in ("view", "permute") or not is_plain_float(node):
        return False
    is_empty = any(same_size(size, 0) for size in shape(node))
    return value(node).is_contiguous() and bool(shape(node)) and not is_empty
