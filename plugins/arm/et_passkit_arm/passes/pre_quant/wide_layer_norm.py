"""``arm.wide_layer_norm``"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, is_tensor, op_name, shape
from et_passkit_arm.storage import require_static_float32

_LEAST_SPREAD = 2**-10  # So that a row of equal values does not set the scale of the factor.


class WideLayerNorm(Rewrite[Node]):
    """Squares need twice the bits, so one outlier leaves none for the variance of other rows.

        d * rsqrt(mean(d * d) + eps)  ->  u * rsqrt(mean(u * u) + eps * r * r), where u = d * r

    This is exact for any positive ``r``, so errors in ``r`` cancel. It only has to give all rows
    about one size: first by their mean magnitude, then by a rough root mean square. The largest
    magnitude would do that in one step, but takes Vela several times as long as both.
    """

    anchors = ("layer_norm", "rms_norm")
    verb = "widened"

    def match(self, node: Node, program: Program) -> Node | None:
        return node if is_tensor(node) else None  # The native form also gives its statistics.

    def check(self, norm: Node, program: Program) -> None:
        require_static_float32(norm, *norm.all_input_nodes)

    def replace(self, norm: Node, edit: Editor) -> None:
        args, is_centred = arguments(norm), op_name(norm) == "layer_norm"
        eps = torch.finfo(torch.float32).eps if args["eps"] is None else args["eps"]
        rank, sizes = len(args["normalized_shape"]), shape(norm)

        def widened(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            rows = x.flatten(-rank) if rank > 1 else x
            d = rows - rows.mean(-1, keepdim=True) if is_centred else rows
            r = (d.abs().mean(-1, keepdim=True) + max(math.sqrt(eps), _LEAST_SPREAD)).reciprocal()
            # A table squares for free; two products in a row would go through 32 bits.
            r = r * (((d * r) ** 2).mean(-1, keepdim=True) + 1.0).rsqrt()
            u, small = d * r, r * math.sqrt(eps)
            y = u * ((u * u).mean(-1, keepdim=True) + small * small).rsqrt()
            y = y.reshape(sizes) if rank > 1 else y
            y = y if weight is None else y * weight
            return y if bias is None else y + bias

        edit.substitute(norm, edit.emit(widened, args["input"], args["weight"], args.get("bias")))
