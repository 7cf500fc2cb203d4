"""``xnnpack.cancel_transposes``"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from et_passkit.builtin.xnnpack import patches
from et_passkit.builtin.xnnpack.passes.runs import (
    Merged,
    Transpose,
    chain_to,
    merged,
    sizes_of,
    view_sizes,
)
from et_passkit.builtin.xnnpack.passes.storage import TO_FIRST, TO_LAST
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    op_name,
    operand,
    permutation_of,
    users,
    value,
)
from et_passkit.engine.quantization import qparams_of

_IS_LAST = patches.CHANNELS_LAST_KEY.load()
_READS_LAST, _IS_STRIDED = "xnnpack.reads_channels_last", "xnnpack.is_strided"
_MOST_RUNS = 4  # A pixel shuffle in one transpose of five axes takes longer than in two.
_RESHAPES = ("view", "squeeze", "unsqueeze")


class CancelTransposes(Rewrite[tuple[list[Node], Merged]]):
    """The backend stores images channels-last, and turns them back even where the model does not.

        to_row_major(image.permute(0, 2, 3, 1))  ->  the image's bytes, with other sizes

    It runs once the backend has placed its own copies. There a view keeps the stored order.
    """

    anchors = (*_RESHAPES, "permute", "to")
    verb = "cancelled"

    def match(self, node: Node, program: Program) -> tuple[list[Node], Merged] | None:
        chain = chain_to(node, _moves)
        if len(chain) < 2 or view_sizes(node).count(-1) > 1 or (one := _as_stored(chain)) is None:
            return None
        alone = (_as_stored([step]) for step in chain if op_name(step) not in _RESHAPES)
        transposes = sum(step is None or step.moves_values for step in alone)
        is_better = transposes > one.moves_values and len(one.order) <= _MOST_RUNS
        return (chain, one) if is_better else None

    def replace(self, found: tuple[list[Node], Merged], edit: Editor) -> None:
        def view(source: Node, sizes: list[int]) -> Node:
            edit.annotate(result := edit.reshape(source, sizes), _READS_LAST, _is_last(source))
            return result

        (*_, last), one = found
        moved = operand(found[0][0])
        if one.moves_values:
            moved = edit.permute(view(moved, one.sizes), one.order)
        result = view(moved, view_sizes(last))
        if _is_last(last):
            edit.annotate(result, _IS_LAST, True)
        # PyTorch's sums round by the strides, so verification needs them as they were.
        edit.annotate(result, _IS_STRIDED, not value(last).is_contiguous())
        edit.annotate(result, "val", value(last))
        edit.replace(last, result)


def view_of_bytes(node: Node, args: Any, kwargs: Any) -> Any:
    """What XNNPACK computes for the views that the pass makes."""
    if _READS_LAST not in node.meta:
        return NotImplemented
    x, sizes = args
    stored = x.permute(TO_LAST) if node.meta[_READS_LAST] else x
    if _is_last(node):
        y = stored.reshape([sizes[axis] for axis in TO_LAST]).permute(TO_FIRST)
    else:
        y = stored.reshape(sizes)
    is_strided = node.meta.get(_IS_STRIDED) and y.dim() == 4
    return y.clone(memory_format=torch.channels_last if is_strided else torch.contiguous_format)


def _is_last(node: Node) -> bool:
    return bool(node.meta.get(_IS_LAST))


def _moves(node: Node) -> bool:
    """Whether it is a movement of floats, between tensors that are stored as it assumes."""
    if op_name(node) not in CancelTransposes.anchors or _READS_LAST in node.meta:
        return False
    source, is_copy = operand(node), op_name(node) == "to"
    if value(node).dtype != torch.float32 or any(map(qparams_of, (source, *users(node)))):
        return False
    gives_last = node.kwargs.get("memory_format") == torch.channels_last
    if op_name(node) == "permute":
        gives_last = _is_last(source)
    takes_last = gives_last != is_copy
    is_as_assumed = (_is_last(source), _is_last(node)) == (takes_last, gives_last)
    return is_as_assumed and bool(value(node).dim() and value(source).dim())


def _as_stored(chain: list[Node]) -> Merged | None:
    """What a chain does to the bytes."""
    source, result = operand(chain[0]), chain[-1]
    steps = [Transpose(sizes_of(operand(n)), o) for n in chain if (o := permutation_of(n))]
    if _is_last(source):
        steps.insert(0, Transpose([sizes_of(source)[axis] for axis in TO_LAST], TO_FIRST))
    if _is_last(result):
        steps.append(Transpose(sizes_of(result), TO_LAST))
    return merged(steps) if steps else Merged([], [])
