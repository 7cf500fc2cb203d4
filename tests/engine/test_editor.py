import torch
from torch import nn

from et_passkit import PassSpec
from et_passkit.engine import Rewrite, operand
from et_passkit.testing import Case, assert_pass


class ThroughChannelsLast(Rewrite):
    """sin(x), computed on a channels-last copy."""

    anchors = ("sin",)

    def match(self, node, program):
        return None if node.meta.get("done") else node

    def replace(self, node, edit):
        x = edit.call(
            torch.ops.aten.clone.default, operand(node), memory_format=torch.channels_last
        )
        edit.annotate(new := edit.call_like(node, input=x), "done", True)
        edit.replace(node, edit.strided_like(new, node))


def check(forward, channels):
    parts = {"conv": lambda: nn.Conv2d(channels, 4, 3)}
    case = Case("", forward, (2, channels, 6, 6), parts=parts)
    assert_pass(PassSpec("test.a", ThroughChannelsLast), *case.build(), stage="pre_quant")


def test_a_replacement_keeps_the_strides_that_a_later_view_needs():
    check(lambda m, x: x.sin().view(2, -1), channels=3)


def test_a_single_channel_keeps_the_stride_that_a_convolution_goes_by():
    check(lambda m, x: m.conv(x.sin()), channels=1)
