"""``qualcomm.guard_flat_planes``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, is_static, shape, value


class GuardFlatPlanes(Rewrite[tuple[Node, Node, Node]]):
    """HTP loses a constant of one value that is joined to a convolution's input, as if it were 0.

    cat([x, ones], 1)  ->  cat([x, x[:, :1] * 0 + ones], 1)
    """

    anchors = ("cat",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> tuple[Node, Node, Node] | None:
        if not (value(node).is_floating_point() and is_static(*shape(node))):
            return None
        parts = [part for part in arguments(node)["tensors"] if value(part).numel()]
        live = [part for part in parts if not program.is_constant(part)]
        flat = [part for part in parts if live and _is_flat(program.constant(part))]
        is_alike = flat and value(flat[0]).dtype == value(live[0]).dtype
        return (node, live[0], flat[0]) if is_alike else None

    def replace(self, match: tuple[Node, Node, Node], edit: Editor) -> None:
        cat, live, flat = match
        dim = arguments(cat)["dim"]
        tied = edit.emit(lambda x, c: torch.ops.aten.slice(x, dim, 0, 1) * 0.0 + c, live, flat)
        cat.replace_input_with(flat, edit.strided_like(tied, flat))


def _is_flat(constant: torch.Tensor | None) -> bool:
    """Whether it may round to one code other than zero, under a scale that it does not choose."""
    return constant is not None and bool(constant.max() - constant.min() < constant.abs().min())
