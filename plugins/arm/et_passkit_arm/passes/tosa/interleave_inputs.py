"""``arm.interleave_inputs``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, is_static, operand, shape, value
from et_passkit.layout import CHANNELS_LAST
from et_passkit_arm import patches
from et_passkit_arm.passes.pre_quant.transpose_inputs import one_hot_kernel
from et_passkit_arm.passes.tosa import nodes
from et_passkit_arm.planning.limits import CHANNELS_PER_STEP, FEW_CHANNELS, MAX_SIDE

_CODES = patches.QUANT_ARGS.load()(1.0, 0, -128, 127, torch.int8)


class InterleaveInputs(Rewrite[Node]):
    """As `arm.transpose_inputs`, for an image that had a pad before its convolution.

    Doing this sooner would make that pad a slow one, in a flow that does not open the seams.
    """

    anchors = ("tosa.TRANSPOSE",)
    verb = "made a convolution"

    def match(self, node: Node, program: Program) -> Node | None:
        image = operand(node)
        if node.args[1] != list(CHANNELS_LAST) or image not in program.user_inputs():
            return None
        if value(image).dtype != torch.int8 or not is_static(*shape(image)):
            return None
        _, channels, height, width = shape(image)
        runs, rest = divmod(height * width, CHANNELS_PER_STEP)
        return node if 1 < channels <= FEW_CHANNELS and runs <= MAX_SIDE and not rest else None

    def replace(self, node: Node, edit: Editor) -> None:
        batch, height, width, channels = shape(node)
        runs = batch, channels, height * width // CHANNELS_PER_STEP, CHANNELS_PER_STEP
        weight = one_hot_kernel(channels).permute(0, 2, 3, 1).to(torch.int8).contiguous()
        sums = nodes.call(
            *(edit, "CONV2D", nodes.reshaped(edit, operand(node), runs)),
            edit.constant(weight, "interleave", sources=()),
            edit.constant(torch.zeros(len(weight), dtype=torch.int32), "bias", sources=()),
            *([1, 1], [0, 0, 0, 0], [1, 1]),
        )
        edit.annotate(sums, "input_qparams", {0: _CODES, 1: _CODES})
        codes = nodes.call(edit, "RESCALE", sums, torch.int8, [1.0], 0, 0)
        edit.replace(node, nodes.reshaped(edit, codes, shape(node)))
