"""``qualcomm.guard_index_put``"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, is_static, require, shape, value

_WIDENED = "qualcomm.widened"


class GuardIndexPut(Rewrite[Node]):
    """The quantizer gives the whole result the scale of the new values, and so clips the old ones.

        index_put(x, indices, v)  ->  index_put(x, indices, split(cat([v, min(x), max(x)]))[0])

    A cache is left alone: its old values are earlier new ones.
    """

    anchors = ("index_put",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Node | None:
        old, new = arguments(node)["input"], arguments(node)["values"]
        if new.meta.get(_WIDENED) or not value(node).is_floating_point():
            return None
        known = program.constant(old)
        is_blank = known is not None and not known.any()
        return None if is_blank or program.state_name(old) in program.mutated else node

    def check(self, node: Node, program: Program) -> None:
        new = arguments(node)["values"]
        require(is_static(*shape(node), *shape(new)), "its sizes are dynamic")
        require(value(node).numel() and value(new).numel(), "it is empty")

    def replace(self, node: Node, edit: Editor) -> None:
        args = arguments(node)
        widened = edit.emit(_widened, args["values"], args["input"], args["accumulate"])
        edit.annotate(widened, _WIDENED, True)
        node.update_arg(2, widened)


def _widened(new: Tensor, old: Tensor, accumulates: bool) -> Tensor:
    row, others = new.reshape(1, -1), old.reshape(1, -1)
    ends = torch.cat([others.amin(1, keepdim=True), others.amax(1, keepdim=True)], 1)
    reach = [ends + row.amin(1, keepdim=True), ends + row.amax(1, keepdim=True)] * accumulates
    joined = torch.cat([row, ends, *reach], 1)
    # A slice would get a scale of its own. The parts of a split keep that of the whole.
    return joined.split([new.numel(), joined.numel() - new.numel()], 1)[0].reshape(new.shape)
