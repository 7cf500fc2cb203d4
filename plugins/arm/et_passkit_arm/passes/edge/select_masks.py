"""``arm.select_masks``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import (
    MOVEMENTS,
    Editor,
    Program,
    Rewrite,
    op_name,
    operand,
    output_qparams,
    require,
    shape,
    value,
)
from et_passkit_arm.passes.edge.marks import mark_quantized

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_PASSING = MOVEMENTS | {"expand", "logical_not", "bitwise_not"}


class SelectMasks(Rewrite[Node]):
    """The U85 compares a decoder's positions, and would leave the cast of the mask to the CPU.

    quantize(float(slots <= positions))  ->  quantize(where(slots <= positions, 1, 0))
    """

    anchors = ("to",)
    verb = "selected"

    def match(self, node: Node, program: Program) -> Node | None:
        source = operand(node)
        while op_name(source) in _PASSING and len(source.all_input_nodes) == 1:
            source = source.all_input_nodes[0]
        is_of_integers = op_name(source) in _COMPARISONS and not any(
            value(side).is_floating_point() for side in source.all_input_nodes
        )
        return node if is_of_integers and output_qparams(node) else None

    def check(self, node: Node, program: Program) -> None:
        require(not program.in_branch(node), "a branch cannot own weights")

    def replace(self, node: Node, edit: Editor) -> None:
        scaling, ops = output_qparams(node), torch.ops.quantized_decomposed
        assert scaling is not None

        def level(number: float) -> Node:
            floats = torch.full([1] * len(shape(node)), number)
            codes = edit.constant(ops.quantize_per_tensor(floats, *scaling.arguments), sources=())
            return edit.call(ops.dequantize_per_tensor.default, codes, *scaling.arguments)

        selected = edit.call(torch.ops.aten.where.self, operand(node), level(1.0), level(0.0))
        mark_quantized(selected, edit)
        edit.replace(node, selected)
