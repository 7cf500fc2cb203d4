"""``xnnpack.lift_signals``"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import (
    Convolution,
    Editor,
    Program,
    Rewrite,
    float_weight,
    is_static,
    only_user,
    op_name,
    require,
    shape,
)


class LiftSignals(Rewrite[Convolution]):
    """XNNPACK's reshapes infer one size, so it refuses a signal of any batch and any length.

    relu(conv1d(x, w))  ->  relu(conv2d(x.unsqueeze(2), w.unsqueeze(2))).squeeze(2)
    """

    anchors = ("convolution",)
    verb = "lifted"

    def match(self, node: Node, program: Program) -> Convolution | None:
        conv = Convolution.at(node)
        if conv is None or len(conv.kernel) != 1 or conv.transposed:
            return None
        return conv if sum(not is_static(size) for size in shape(conv.input)) > 1 else None

    def check(self, conv: Convolution, program: Program) -> None:
        require(conv.padding, "its padding differs between the two sides")
        float_weight(conv.weight, program)

    def replace(self, conv: Convolution, edit: Editor) -> None:
        assert conv.padding is not None
        settings = (1, *conv.stride), (0, *conv.padding), (1, *conv.dilation), conv.groups
        weight = float_weight(conv.weight, edit.program).unsqueeze(2)
        operands = edit.constant(weight, "weight", [conv.weight]), conv.bias

        def lifted(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return functional.conv2d(x.unsqueeze(2), weight, bias, *settings)

        y, region = edit.emit(lifted, conv.input, *operands), [conv.node]
        user = only_user(conv.node)
        if user and op_name(user) in ("relu", "hardtanh"):  # A quantizer fuses these.
            y, region = edit.call_like(user, input=y), [conv.node, user]
        edit.substitute(region[-1], edit.emit(torch.squeeze, y, 2), region)
