"""``xnnpack.linear_products``, which before quantization is ``xnnpack.quantize_products``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.builtin.xnnpack.passes.floats import is_part_of_linear
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    float_weight,
    op_name,
    operand,
    permutation_of,
    shape,
    value,
)


class LinearProducts(Rewrite[Node]):
    """A product with a transposed weight, as in a tied head, would stay on the CPU.

    x @ table.T  ->  linear(x, table)
    """

    anchors = ("matmul", "mm")
    verb = "delegated"

    def match(self, node: Node, program: Program) -> Node | None:
        x, matrix = operand(node), operand(node, 1)
        is_layer = len(shape(matrix)) == 2 and len(shape(x)) > 1 and not program.is_constant(x)
        is_float = value(node).dtype == torch.float32 and not is_part_of_linear(node)
        return node if is_layer and is_float and program.is_constant(matrix) else None

    def check(self, node: Node, program: Program) -> None:
        float_weight(operand(node, 1), program)

    def replace(self, node: Node, edit: Editor) -> None:
        matrix = operand(node, 1)
        is_named = op_name(matrix) in ("t", "numpy_T", "mT")
        is_transposed = is_named or permutation_of(matrix) == (1, 0)
        if is_transposed and edit.program.state_name(operand(matrix)):
            weight = operand(matrix)  # It stays tied.
        else:
            weight = edit.constant(float_weight(matrix, edit.program).T, "weight", [matrix])
        edit.substitute(node, edit.call(torch.ops.aten.linear.default, operand(node), weight))
