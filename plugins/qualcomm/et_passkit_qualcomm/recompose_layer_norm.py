"""``qualcomm.recompose_layer_norm``"""

from __future__ import annotations

from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import Editor, Program, Rewrite, inverse_permutation, require
from et_passkit_qualcomm.norms import MOMENTS, Norm, layer_norm_at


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
        def whole(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            if norm.axis == x.dim() - 1:
                return functional.layer_norm(x, [int(x.shape[-1])], weight, bias, norm.eps)
            order = (*(axis for axis in range(x.dim()) if axis != norm.axis), norm.axis)
            width = [int(x.shape[norm.axis])]
            y = functional.layer_norm(x.permute(order), width, weight, bias, norm.eps)
            return y.permute(inverse_permutation(order))

        edit = edit.before(norm.result)
        norm.replace(edit, edit.emit(whole, norm.x, norm.weight, norm.bias))
