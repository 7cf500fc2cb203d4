"""``qualcomm.guard_rms_norm``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, output_qparams, shape
from et_passkit_qualcomm.passes.backend_rms_norm import backend_matches
from et_passkit_qualcomm.passes.folded import require_unfolded


class GuardRmsNorm(Rewrite[Node]):
    """The backend would replace this look-alike with ``rms_norm``, and compute something else.

        mean(x, -1, keepdim=True)  ->  unsqueeze(mean(x, -1), -1)

    Its pattern needs the mean and the addition side by side. A true RMS norm is left for it.
    """

    anchors = ("mean",)
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Node | None:
        return (
            node if any(found.fault(program) for found in backend_matches(node, program)) else None
        )

    def check(self, mean: Node, program: Program) -> None:
        require_unfolded(mean)

    def replace(self, mean: Node, edit: Editor) -> None:
        aten, args = torch.ops.aten, arguments(mean)
        cast = {"dtype": args["dtype"]} if args["dtype"] else {}
        flat = edit.call(aten.mean.dim, args["input"], [-1], False, **cast)
        flat = edit.requantize(flat, output_qparams(mean))
        whole = (
            edit.call(aten.unsqueeze.default, flat, -1) if shape(mean) else edit.reshape(flat, [])
        )
        edit.replace(mean, whole)
