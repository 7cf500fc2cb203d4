"""``xnnpack.sink_permutes``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.builtin.xnnpack.passes.floats import is_live_float, is_plain_float
from et_passkit.builtin.xnnpack.passes.storage import TO_FIRST, may_be_channels_last
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    inverse_permutation,
    is_pointwise,
    is_tensor,
    operand,
    permutation_of,
    users,
    value,
)
from et_passkit.engine.quantization import qparams_of

_CHANNELS_FIRST = TO_FIRST, (0, 2, 1)


class SinkPermutes(Rewrite[tuple[Node, tuple[int, ...]]]):
    """A permute that puts the channels first is free if the next operator takes them last again.

    relu(x.permute(0, 3, 1, 2) * scale)  ->  relu(x * scale, transposed).permute(0, 3, 1, 2)
    """

    anchors = ("permute",)
    verb = "sunk"

    def match(self, node: Node, program: Program) -> tuple[Node, tuple[int, ...]] | None:
        order, readers = _order_of(node), users(node)
        if not (order and is_live_float(node, program) and is_plain_float(node)):
            return None
        if not all(map(is_pointwise, readers)):
            return None
        return next(((own, order) for own in readers if _can_precede(own, order, program)), None)

    def replace(self, found: tuple[Node, tuple[int, ...]], edit: Editor) -> None:
        reader, order = found
        edit = edit.before(reader)

        def unpermuted(source: Node) -> Node:
            if (known := edit.program.constant(source)) is None:
                return operand(source)
            turned = known[(None,) * (len(order) - known.dim())].permute(inverse_permutation(order))
            return edit.constant(turned, "turned", [source]) if known.dim() else source

        given = arguments(reader).items()
        changes = {name: unpermuted(own) for name, own in given if isinstance(own, Node)}
        edit.replace(reader, edit.permute(edit.call_like(reader, **changes), order))


def _order_of(node: Node) -> tuple[int, ...] | None:
    order = permutation_of(node)
    is_free = order in _CHANNELS_FIRST and not qparams_of(operand(node))
    return order if is_free and not may_be_channels_last(operand(node)) else None


def _can_precede(reader: Node, order: tuple[int, ...], program: Program) -> bool:
    def fits(source: Node) -> bool:
        is_known = not qparams_of(source) and program.constant(source) is not None
        return is_known or _order_of(source) == order

    if not is_tensor(reader) or any(map(qparams_of, users(reader))) or "dim_order" in reader.kwargs:
        return False
    is_alike = value(reader).dim() == len(order) and value(reader).dtype == torch.float32
    return is_alike and all(map(fits, reader.all_input_nodes))
