"""``xnnpack.store_weights``"""

from __future__ import annotations

from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, op_name, operand, require, users

_DEQUANTIZE = "torchao.dequantize_affine"


class StoreWeights(Rewrite[Node]):
    """Neither XNNPACK nor the runtime multiplies floats by the codes of a weight-only model.

    linear(x, dequantize(codes))  ->  linear(x, the values of those codes, in float)
    """

    anchors = (_DEQUANTIZE,)
    verb = "stored"

    def match(self, node: Node, program: Program) -> Node | None:
        layers = (user for user in users(node) if op_name(user) in ("linear", "convolution"))
        takes_floats = any(op_name(operand(layer)) != _DEQUANTIZE for layer in layers)
        return node if takes_floats and program.is_constant(node) else None

    def check(self, node: Node, program: Program) -> None:
        require(not program.in_branch(node), "a branch cannot own weights")

    def replace(self, node: Node, edit: Editor) -> None:
        values = edit.program.constant(node)
        assert values is not None
        edit.replace(node, edit.constant(values, "weight", sources=()))
