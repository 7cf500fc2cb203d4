"""``samsung.guard_activation``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    only_user,
    op_name,
    operand,
    output_qparams,
)
from et_passkit_samsung.activations import RECTIFIERS, Bounds, bounds, fused_kind

_DROPPED_BY_BACKEND = ("clone", "alias", "to")


@dataclass(frozen=True)
class Unfusable:
    layer: Node
    activation: Node
    bounds: Bounds


class GuardActivation(Rewrite[Unfusable]):
    """The backend tries to fuse more than ENN can. It leaves ``clamp`` alone.

        hardtanh(conv(x), -1, 1)  ->  clamp(conv(x), -1, 1)
        relu(linear(x))           ->  clamp(linear(x), min=0)

    It crashes on the first. In int8 it deletes the second, which no linear builder then applies.
    """

    anchors = RECTIFIERS
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Unfusable | None:
        layer = operand(node)
        while op_name(layer) in _DROPPED_BY_BACKEND and only_user(layer):
            layer = operand(layer)
        if op_name(layer) not in ("convolution", "linear") or not only_user(layer):
            return None
        # The backend knows a hardtanh only as relu6, even where its bounds are those of relu.
        known = op_name(node) != "hardtanh" or fused_kind(node) == "RELU6"
        if (limits := bounds(node)) is None or (known and op_name(layer) == "convolution"):
            return None
        # Quantized as a clamp, the layer's scale would have to cover the values that it discards.
        # As a relu it gets the narrow one, and this pass comes again after the quantizer.
        awaits_quantizer = not (program.is_edge or output_qparams(node))
        return None if known and awaits_quantizer else Unfusable(layer, node, limits)

    def replace(self, found: Unfusable, edit: Editor) -> None:
        # A quantizer that counted on the fusion gave the layer no output scale. Rounding to the
        # activation's scale before clamping as well changes nothing.
        x = edit.requantize(operand(found.activation), output_qparams(found.activation))
        edit.replace(found.activation, edit.call(torch.ops.aten.clamp.default, x, *found.bounds))
