import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from et_passkit.engine import op_name, operand
from et_passkit.testing import Case, assert_pass, fake_quantize

PARTS = {"conv": lambda: nn.Conv2d(3, 4, 3), "linear": lambda: nn.Linear(8, 4)}
RELU_LIKE = pytest.mark.parametrize(
    ("activation", "kind"),
    [
        (lambda y: y.clamp(0, 6), "RELU6"),
        (lambda y: y.clip_(min=0.0, max=6.0), "RELU6"),
        (lambda y: y.clamp(min=0), "RELU"),
        (lambda y: y.clamp_min_(0), "RELU"),
        (lambda y: functional.hardtanh(y, 0, math.inf), "RELU"),
    ],
)


def check(name, forward, **options):
    return assert_pass(f"samsung.{name}", *Case("", forward, parts=PARTS).build(), **options)


@RELU_LIKE
def test_a_clamp_becomes_what_the_quantizer_fuses(activation, kind):
    batch = ({0: Dim("batch", max=6)},)
    outcome = check("clamp_to_relu", lambda m, x: activation(m.conv(x)), dynamic_shapes=batch)
    assert outcome.find("relu" if kind == "RELU" else "hardtanh")
    assert not outcome.find("clamp", "clamp_min")


@RELU_LIKE
def test_a_clamp_is_fused(activation, kind):
    outcome = check("fuse_conv_activation", lambda m, x: activation(m.conv(x)), scope="delegate")
    assert outcome.find("convolution")[0].meta["activation"] == kind
    assert not outcome.find("clamp", "hardtanh")


def read_through_a_view(m, x):
    y = m.conv(x)
    flat = y.flatten(1)
    return y.clamp_(min=0), flat + 1


def test_a_clamp_that_is_read_through_a_view_stays_in_place():
    assert "2 users" in check("clamp_to_relu", read_through_a_view, fires=False).remarks


@pytest.mark.parametrize("name", ["clamp_to_relu", "fuse_conv_activation"])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.conv(x).clamp(0, 5),
        lambda m, x: m.conv(x).clamp(max=6),
        lambda m, x: m.conv(x).clamp(min=x.amin()),
    ],
)
def test_other_clamps_are_left_alone(name, forward):
    check(name, forward, fires=False, on_runtime=False)


@pytest.mark.parametrize("stage", ["pre_quant", "post_quant"])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: functional.hardtanh(m.conv(x)),
        lambda m, x: functional.hardtanh_(m.conv(x).clone(), 0.0, 4.0),
    ],
)
def test_a_hardtanh_with_other_bounds_becomes_a_clamp(forward, stage):
    outcome = check("guard_activation", forward, stage=stage)
    assert outcome.find("clamp") and not outcome.find("hardtanh")


def test_a_layer_that_counted_on_fusion_gets_an_output_grid():
    outcome = check(
        "guard_activation", lambda m, x: fake_quantize(functional.hardtanh(m.conv(x), 0.0, 4.03))
    )
    assert op_name(operand(outcome.find("clamp")[0])) == "dequantize"


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: functional.relu6(m.conv(x)),
        lambda m, x: m.conv(x).relu(),
        lambda m, x: functional.hardtanh(torch.sin(x)),
    ],
)
def test_what_the_backend_handles_is_not_guarded(forward):
    check("guard_activation", forward, fires=False, on_runtime=False)
