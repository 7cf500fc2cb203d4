"""``arm.convert_by_product``"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    input_qparams,
    output_qparams,
    require,
    value,
)
from et_passkit_arm.passes.edge.marks import mark_quantized
from et_passkit_arm.storage import require_static_float32


class ConvertByProduct(Rewrite[Node]):
    """A rescale that stands alone takes Vela two to eight times as long as a product.

    quantize(dequantize(x), other dtype)  ->  quantize(dequantize(x) * 1, other dtype)
    """

    anchors = ("dequantize",)
    verb = "converted"

    def match(self, node: Node, program: Program) -> Node | None:
        given, wanted = input_qparams(node), output_qparams(node)
        is_conversion = (
            given and wanted and {given.dtype, wanted.dtype} == {torch.int8, torch.int16}
        )
        return node if is_conversion and not program.is_constant(node) else None

    def check(self, dequantize: Node, program: Program) -> None:
        require_static_float32(dequantize)
        require(not program.in_branch(dequantize), "a branch cannot own weights")

    def replace(self, dequantize: Node, edit: Editor) -> None:
        given = input_qparams(dequantize)
        assert given is not None
        unit = replace(given, scale=1.0, zero_point=0)
        code = edit.constant(torch.ones([1] * value(dequantize).dim(), dtype=given.dtype), "one")
        one = edit.call(
            torch.ops.quantized_decomposed.dequantize_per_tensor.default, code, *unit.arguments
        )
        product = edit.emit(torch.mul, edit.call_like(dequantize), one)
        # The partitioner takes only what the quantizer has marked.
        mark_quantized(product, edit)
        edit.replace(dequantize, product)
