"""``qualcomm.guard_casts``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, only_user, op_name, operand, users, value

_CASTS = ("to", "type_as")
_WHOLE_NUMBERS = ("trunc", "floor", "ceil", "sign")


class GuardCasts(Rewrite[Node]):
    """The backend fuses two casts into the last, and so loses what the first one discards.

        x.int().float()   ->  trunc(x)
        x.bool().float()  ->  (x != 0).float()

    Where the integers are needed, or are narrow enough to wrap around, the cast stays behind the
    ``trunc``. Elsewhere it goes: a quantized 3 may come back as 2.98, which a cast would make 2.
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
        x = operand(cast)
        if (user := only_user(cast)) and _returns_to_its_floats(cast, user):
            edit.substitute(user, edit.emit(torch.trunc, x))
        else:
            exact = (lambda t: t != 0) if value(cast).dtype == torch.bool else torch.trunc
            edit.replace(cast, edit.call_like(cast, input=edit.emit(exact, x)))


def _returns_to_its_floats(cast: Node, user: Node) -> bool:
    is_cast_back = op_name(user) in _CASTS and operand(user) is cast
    is_wide = value(cast).dtype in (torch.int32, torch.int64)
    return is_cast_back and is_wide and value(user).dtype == value(operand(cast)).dtype


def _is_whole(x: Node) -> bool:
    rounded = op_name(x) == "round" and not x.kwargs.get("decimals")
    return rounded or op_name(x) in _WHOLE_NUMBERS


def _is_cast_again(node: Node) -> bool:
    return any(
        operand(user) is node and (op_name(user) in _CASTS or _is_cast_again(user))
        for user in users(node)
        if op_name(user) in (*_CASTS, "clone", "alias")
    )
