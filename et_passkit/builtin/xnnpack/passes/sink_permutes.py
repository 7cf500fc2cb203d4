"""``xnnpack.sink_permutes``"""

from __future__ import annotations

import torch
from torch.fx import Node, map_arg

from et_passkit.builtin.xnnpack.passes.floats import is_live_float
from et_passkit.builtin.xnnpack.passes.storage import TO_FIRST, TO_LAST, may_be_channels_last
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    is_pointwise,
    is_tensor,
    operand,
    permutation_of,
    users,
    value,
)
from et_passkit.engine.quantization import qparams_of


class SinkPermutes(Rewrite[Node]):
    """A permute into an image is free if the next operator takes that image channels-last.

    relu(x.permute(0, 3, 1, 2) * scale)  ->  relu(x * scale, transposed).permute(0, 3, 1, 2)
    """

    anchors = ("permute",)
    verb = "sunk"

    def match(self, node: Node, program: Program) -> Node | None:
        if not _makes_image(node) or not is_live_float(node, program):
            return None
        readers = users(node)
        if not all(map(is_pointwise, readers)):
            return None
        return next((reader for reader in readers if _can_precede(reader, program)), None)

    def replace(self, reader: Node, edit: Editor) -> None:
        edit = edit.before(reader)

        def unpermuted(source: Node) -> Node:
            if (known := edit.program.constant(source)) is None:
                return operand(source)
            turned = known[(None,) * (4 - known.dim())].permute(TO_LAST)
            return edit.constant(turned, "turned", [source]) if known.dim() else source

        names = [name for name, given in arguments(reader).items() if isinstance(given, Node)]
        changes = {name: map_arg(arguments(reader)[name], unpermuted) for name in names}
        edit.replace(reader, edit.permute(edit.call_like(reader, **changes), TO_FIRST))


def _makes_image(node: Node) -> bool:
    return permutation_of(node) == TO_FIRST and not may_be_channels_last(operand(node))


def _can_precede(reader: Node, program: Program) -> bool:
    def fits(source: Node) -> bool:
        is_known = program.constant(source) is not None and not qparams_of(source)
        return is_known or _makes_image(source)

    if not is_tensor(reader) or any(map(qparams_of, users(reader))) or "dim_order" in reader.kwargs:
        return False
    is_image = value(reader).dim() == 4 and value(reader).dtype == torch.float32
    return is_image and all(map(fits, reader.all_input_nodes))
