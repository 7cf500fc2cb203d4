"""``xnnpack.store_computed_weights``"""

from __future__ import annotations

from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, float_weight
from et_passkit.quantization.layers import is_qdq


class StoreComputedWeights(Rewrite[list[Node]]):
    """XNNPACK packs weights when it loads, so it leaves a layer that computes them to the CPU.

    conv(x, weight_norm(v, g)), linear(x, packed.chunk(3)[0])  ->  the layer, with a stored weight
    """

    anchors = ("linear", "convolution")
    verb = "stored"

    def match(self, node: Node, program: Program) -> list[Node] | None:
        given = [own for own in map(arguments(node).get, ("weight", "bias")) if own]
        computed = [own for own in given if own.op == "call_function" and not is_qdq(own)]
        return computed if computed and all(map(program.is_constant, given)) else None

    def check(self, computed: list[Node], program: Program) -> None:
        for node in computed:
            float_weight(node, program)

    def replace(self, computed: list[Node], edit: Editor) -> None:
        for node in dict.fromkeys(computed):
            values = float_weight(node, edit.program).clone()
            edit.replace(node, edit.before(node).constant(values, "stored", [node]))
