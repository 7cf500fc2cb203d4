"""``xnnpack.split_dynamic_scales``"""

from __future__ import annotations

from torch import Tensor
from torch.fx import Node

from et_passkit.builtin.xnnpack.passes.storage import may_be_channels_last
from et_passkit.engine import Editor, Program, Rewrite, arguments, op_name, operand, readers, shape


class SplitDynamicScales(Rewrite[Node]):
    """XNNPACK lays dynamically quantized codes out for one reader, and cannot transpose them.

    q = quantize(x, *choose_qparams(x)); conv(q), f(q)  ->  a quantize and a choose_qparams for each
    linear(quantize(image))                             ->  linear(quantize(rows of the image))
    """

    anchors = ("convolution", "linear")
    verb = "given its own scale"

    def match(self, node: Node, program: Program) -> Node | None:
        if op_name(floats := operand(node)) != "dequantize":
            return None
        codes, scale = operand(floats), floats.args[1]
        is_dynamic = isinstance(scale, Node) and op_name(scale) == "getitem"
        if not (is_dynamic and op_name(codes) == "quantize"):
            return None
        if op_name(node) == "linear":
            return node if may_be_channels_last(operand(codes)) else None
        return node if len(readers(codes)) > 1 else None

    def replace(self, node: Node, edit: Editor) -> None:
        floats, is_linear = operand(node), op_name(node) == "linear"
        x = image = operand(codes := operand(floats))
        if is_linear:
            x = edit.emit(Tensor.flatten, image, 0, 2)
        chosen = edit.call_like(operand(operand(floats, 1)), input=x)
        own = {name: edit.item(chosen, k) for k, name in enumerate(list(arguments(floats))[1:3])}
        rounded = edit.call_like(floats, input=edit.call_like(codes, input=x, **own), **own)
        result = edit.call_like(node, input=rounded)
        if is_linear:
            result = edit.reshape(
                result, [*(edit.size(image, k) for k in range(3)), shape(node)[3]]
            )
        edit.substitute(node, result)
