"""``qualcomm.guard_casts``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, op_name, operand, users, value

_CASTS = ("to", "type_as")
_WHOLE_NUMBERS = ("trunc", "floor", "ceil", "sign")


class GuardCasts(Rewrite[Node]):
    """The backend fuses two casts into the last, and so loses what the first one discards.

    x.int().float()   ->  trunc(x).int().float()
    x.bool().float()  ->  (x != 0).float()
    """

    anchors = _CASTS
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Node | None:
        x = operand(node)
        given, wanted = value(x).dtype, value(node).dtype
        if wanted == torch.bool:
            discards = given != torch.bool
        else:
            to_integer = not (wanted.is_floating_point or wanted.is_complex)
            discards = given.is_floating_point and to_integer and not _is_whole(x)
        return node if discards and _is_cast_again(node) else None

    def replace(self, cast: Node, edit: Editor) -> None:
        if value(cast).dtype == torch.bool:
            exact = edit.call(torch.ops.aten.ne.Scalar, operand(cast), 0)
        else:
            exact = edit.call(torch.ops.aten.trunc.default, operand(cast))
        edit.replace(cast, edit.call_like(cast, input=exact))


def _is_whole(x: Node) -> bool:
    rounded = op_name(x) == "round" and not x.kwargs.get("decimals")
    return rounded or op_name(x) in _WHOLE_NUMBERS


def _is_cast_again(node: Node) -> bool:
    return any(
        operand(user) is node and (op_name(user) in _CASTS or _is_cast_again(user))
        for user in users(node)
        if op_name(user) in (*_CASTS, "clone", "alias")
    )
