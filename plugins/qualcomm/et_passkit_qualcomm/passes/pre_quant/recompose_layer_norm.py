"""``qualcomm.recompose_layer_norm``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, inverse_permutation, require, shape
from et_passkit_qualcomm.passes.norms import MOMENTS, Norm, layer_norm_at


class RecomposeLayerNorm(Rewrite[Norm]):
    """As one operator, HTP keeps the moments wide instead of rounding them at every step.

        (x - mean(x)) / sqrt(var(x) + eps) * w + b  ->  layer_norm(x, [c], w, b, eps)

    Any arithmetic that multiplies out to this matches. Another axis than the last is moved there.
    """

    anchors = MOMENTS
    verb = "recomposed"

    def match(self, node: Node, program: Program) -> Norm | None:
        return layer_norm_at(node, program)

    def check(self, norm: Norm, program: Program) -> None:
        plain = norm.weight is None and norm.bias is None
        require(plain or not program.in_branch(norm.result), "a branch cannot own its weights")
        norm.require_replaceable(program)

    def replace(self, norm: Norm, edit: Editor) -> None:
        edit, x, sizes = edit.before(norm.result), norm.x, shape(norm.x)
        weight = None if norm.weight is None else edit.constant(norm.weight, "weight")
        bias = None if norm.bias is None else edit.constant(norm.bias, "bias")
        order = (*(axis for axis in range(len(sizes)) if axis != norm.axis), norm.axis)
        moved = norm.axis != len(sizes) - 1

        x = edit.permute(x, order) if moved else x
        # Not emitted: that would leave out a weight of None, which the quantizer reads by position.
        width = [int(sizes[norm.axis])]
        x = edit.call(torch.ops.aten.layer_norm.default, x, width, weight, bias, norm.eps)
        norm.replace(edit, edit.permute(x, inverse_permutation(order)) if moved else x)
