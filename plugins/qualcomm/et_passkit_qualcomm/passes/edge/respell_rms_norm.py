"""``qualcomm.respell_rms_norm``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, require, shape
from et_passkit_qualcomm.passes.backend_rms_norm import backend_matches
from et_passkit_qualcomm.passes.folded import require_unfolded
from et_passkit_qualcomm.passes.norms import MOMENTS, Norm, rms_norm_at

aten = torch.ops.aten


class RespellRmsNorm(Rewrite[Norm]):
    """HTP's RmsNorm is more exact than its parts in fp16, and less exact in int8.

        x / sqrt(mean(x * x) + eps) * (1 + w)  ->  w1 * (x * rsqrt(mean(x ** 2) + eps))

    So this is an edge pass: where q/dq nodes lie between the parts, nothing matches. It leaves
    the last step to the backend, because no portable kernel would run an undelegated ``rms_norm``.
    """

    anchors = MOMENTS
    verb = "respelled"

    def match(self, node: Node, program: Program) -> Norm | None:
        if any(not found.fault(program) for found in backend_matches(node, program)):
            return None
        return rms_norm_at(node, program)

    def check(self, norm: Norm, program: Program) -> None:
        require(norm.axis == len(shape(norm.x)) - 1, "it is not over the last axis")
        require(shape(norm.x)[-1] > 1, "it is over a single value")
        require(not program.in_branch(norm.result), "a branch cannot own its weight")
        require_unfolded(norm.result)
        norm.require_replaceable(program)

    def replace(self, norm: Norm, edit: Editor) -> None:
        edit, x = edit.before(norm.result), norm.x
        weight = torch.ones(int(shape(x)[-1])) if norm.weight is None else norm.weight
        # Not emitted: that would make a tensor of eps, and the backend's pattern needs a number.
        mean = edit.call(aten.mean.dim, edit.call(aten.pow.Tensor_Scalar, x, 2), [-1], True)
        rsqrt = edit.call(aten.rsqrt.default, edit.call(aten.add.Scalar, mean, norm.eps))
        scaled = edit.call(aten.mul.Tensor, x, rsqrt)
        weighted = edit.call(aten.mul.Tensor, scaled, edit.constant(weight, "weight"))
        norm.replace(edit, weighted)
