"""``xnnpack.hoist_last_token``"""

from __future__ import annotations

from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    aliasing,
    arguments,
    is_pointwise,
    is_static,
    normalize_axis,
    only_user,
    op_name,
    operand,
    require,
    shape,
)
from et_passkit.engine.ops import is_random


class HoistLastToken(Rewrite[list[Node]]):
    """A prompt needs the logits of one token. ``core.hoist_slices`` takes only fixed sizes.

    linear(x, head)[:, -1]  ->  linear(x[:, -1], head)
    """

    anchors = ("select",)
    verb = "hoisted"

    def match(self, node: Node, program: Program) -> list[Node] | None:
        sizes = shape(operand(node))
        axis = normalize_axis(arguments(node)["dim"], len(sizes))
        if axis == len(sizes) - 1 or is_static(sizes[axis]) or len(node.all_input_nodes) > 1:
            return None
        chain = [node]
        while only_user(source := chain[0].all_input_nodes[0]):
            chain.insert(0, source)
            if op_name(source) == "linear":
                return chain if len(shape(arguments(source)["weight"])) == 2 else None
            if not is_pointwise(source) or len(source.all_input_nodes) > 1 or is_random(source):
                break
        return None

    def check(self, chain: list[Node], program: Program) -> None:
        require(not any(map(aliasing.written, chain)), "a step works in place")
        require(program.is_constant(operand(chain[0], 1)), "its weight is computed")

    def replace(self, chain: list[Node], edit: Editor) -> None:
        layer, *steps, select = chain
        here = edit.before(layer)
        result = here.call_like(layer, input=here.call_like(select, input=operand(layer)))
        for step in steps:
            (source,) = step.all_input_nodes
            keys = [key for key, given in arguments(step).items() if given is source]
            result = here.call_like(step, **dict.fromkeys(keys, result))
        edit.substitute(select, result)
