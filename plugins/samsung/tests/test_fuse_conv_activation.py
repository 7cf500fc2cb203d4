import pytest
import torch
from executorch.exir import to_edge
from torch import nn
from torch.export import Dim
from torch.nn import functional

import et_passkit
from et_passkit.engine import Program
from et_passkit.testing import Case, assert_pass, fake_quantize

NAME = "samsung.fuse_conv_activation"
CONV = {"conv": lambda: nn.Conv2d(3, 4, 3, padding=1)}


def with_skip(m, x):
    y = m.conv(x)
    return y.relu() + y


def also_returned(m, x):
    y = m.conv(x)
    return y.relu(), y


def in_branch(m, x):
    return torch.cond(x.amax() > 0, lambda t: m.conv(t).relu(), lambda t: m.conv(t).sin(), (x,))


RELU = Case("relu", lambda m, x: m.conv(x).relu() + 1, parts=CONV)
FUSED = [
    (RELU, "RELU"),
    (Case("in_place_output", lambda m, x: m.conv(x).relu_(), parts=CONV), "RELU"),
    (Case("relu6", lambda m, x: functional.relu6(m.conv(x)), parts=CONV), "RELU6"),
    (
        Case("transposed", RELU.forward, parts={"conv": lambda: nn.ConvTranspose2d(3, 4, 2, 2)}),
        "RELU",
    ),
    (
        Case(
            "dynamic_1d",
            RELU.forward,
            (2, 3, 8),
            parts={"conv": lambda: nn.Conv1d(3, 4, 3)},
            dynamic_shapes=({0: Dim("batch", max=6)},),
        ),
        "RELU",
    ),
    (Case("in_branch", in_branch, parts=CONV), "RELU"),
]


@pytest.mark.parametrize("scope", ["program", "delegate"])
@pytest.mark.parametrize(("case", "kind"), FUSED, ids=str)
def test_the_activation_goes_only_in_a_delegate(case, kind, scope):
    outcome = assert_pass(NAME, *case.build(), scope=scope, dynamic_shapes=case.dynamic_shapes)
    assert outcome.find("convolution")[0].meta["activation"] == kind
    assert len(outcome.find("relu", "hardtanh")) == (scope == "program")


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: functional.hardtanh(m.conv(x), 0.0, 4.0), "neither relu nor relu6"),
        (lambda m, x: functional.hardtanh(m.conv(x)), "neither relu nor relu6"),
        (with_skip, "its output has 2 users"),
        (also_returned, "its output has 2 users"),
        (lambda m, x: fake_quantize(m.conv(x)).relu(), "its own output is quantized"),
    ],
)
def test_refusals_give_their_reason(forward, reason):
    assert reason in assert_pass(NAME, *Case("", forward, parts=CONV).build(), fires=False).remarks


def test_a_second_activation_is_not_fused_over_the_first():
    case = Case("twice", lambda m, x: functional.relu6(m.conv(x)).relu(), parts=CONV)
    outcome = assert_pass(NAME, *case.build(), scope="delegate")
    assert outcome.find("convolution")[0].meta["activation"] == "RELU6"
    assert outcome.find("relu")


def annotated(operator, **meta):
    program = to_edge(torch.export.export(*RELU.build())).exported_program()
    Program(program).find({operator})[0].meta.update(meta)
    (conv,) = Program(et_passkit.plan("samsung").preprocess(program)).find({"convolution"})
    return conv.meta


def test_the_quantization_of_the_activation_moves_to_the_convolution():
    meta = annotated("relu", quantize_attrs={"scales": 0.5}, real_out=True)
    assert (meta["quantize_attrs"], meta["real_out"]) == ({"scales": 0.5}, True)


def test_a_convolution_with_quantize_attrs_is_left_alone():
    assert "activation" not in annotated("convolution", quantize_attrs={"scales": 0.5})
