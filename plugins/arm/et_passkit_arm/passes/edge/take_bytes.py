"""``arm.take_bytes``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    QuantParams,
    Rewrite,
    operand,
    output_qparams,
    require,
    users,
    value,
)
from et_passkit_arm.storage import require_static_float32

_AS_THEY_ARE = QuantParams(1.0, 0, 0, 255, torch.uint8)


class TakeBytes(Rewrite[Node]):
    """The CPU would turn each pixel into a float and then into a code. The NPU can read bytes.

    quantize(pixels.float())  ->  quantize(dequantize(pixels, scale 1))
    """

    anchors = ("to",)
    verb = "left to the NPU"

    def match(self, node: Node, program: Program) -> Node | None:
        is_input = operand(node) in program.user_inputs()
        is_of_bytes = is_input and value(operand(node)).dtype == torch.uint8
        return node if is_of_bytes and output_qparams(node) else None

    def check(self, cast: Node, program: Program) -> None:
        require_static_float32(cast)
        require(len(users(operand(cast))) == 1, "the bytes are also used elsewhere")
        require(value(cast).stride() == value(operand(cast)).stride(), "it changes their order")

    def replace(self, cast: Node, edit: Editor) -> None:
        dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor.default
        edit.replace(cast, edit.call(dequantize, operand(cast), *_AS_THEY_ARE.arguments))
