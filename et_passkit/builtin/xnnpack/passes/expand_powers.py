"""``xnnpack.expand_powers``"""

from __future__ import annotations

from torch.fx import Node

from et_passkit.builtin.xnnpack.passes.floats import is_plain_float
from et_passkit.engine import Editor, Program, Rewrite, arguments, is_tensor, operand


class ExpandPowers(Rewrite[Node]):
    """XNNPACK's only power is the integer 2. GPT-2 writes its GELU with a cube.

    pow(x, 2.0), pow(x, 3)  ->  x * x, x * x * x
    """

    anchors = ("pow",)
    verb = "expanded"

    def match(self, node: Node, program: Program) -> Node | None:
        args = arguments(node)
        is_wanted = is_tensor(args["input"]) and repr(args["exponent"]) in ("2.0", "3", "3.0")
        return node if is_wanted and is_plain_float(node) else None

    def replace(self, node: Node, edit: Editor) -> None:
        is_cube = arguments(node)["exponent"] == 3
        edit.substitute(node, edit.emit(lambda x: x * x * x if is_cube else x * x, operand(node)))
