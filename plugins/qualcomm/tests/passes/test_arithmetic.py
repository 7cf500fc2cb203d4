"""GELU and the norms, in many spellings."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

from et_passkit.testing import Case, assert_pass, fake_quantize

GELU = "qualcomm.recompose_gelu"
LAYER_NORM = "qualcomm.recompose_layer_norm"
RMS_NORM = "qualcomm.respell_rms_norm"
ROOT2, TOKENS = math.sqrt(2), (2, 5, 8)
ARITHMETIC = ("erf", "mean", "sum", "var", "mul", "div", "sub", "sqrt", "rsqrt", "pow")
PARTS = {
    "w": lambda: nn.Parameter(torch.rand(8) + 0.5),
    "b": lambda: nn.Parameter(torch.randn(8)),
    "half_": lambda: torch.tensor(0.5),
}


def check(name, forward, sizes=TOKENS, **options):
    return assert_pass(name, *Case("", forward, sizes, parts=PARTS).build(), **options)


def cases(**forwards):
    return pytest.mark.parametrize("forward", forwards.values(), ids=forwards)


def refusals(**pairs):
    return pytest.mark.parametrize(("forward", "reason"), pairs.values(), ids=pairs)


def gelu(x):
    return x * 0.5 * (1 + torch.erf(x / ROOT2))


@cases(
    usual=lambda m, x: gelu(x),
    reversed=lambda m, x: (torch.erf(0.7071 * x) + 1) * x / 2,
    multiplied_out=lambda m, x: 0.5 * x + 0.5 * x * torch.erf(x * 2**-0.5),
    with_alpha=lambda m, x: torch.add(x, x * torch.erf(x / 2 * ROOT2), alpha=1) * m.half_,
    in_place=lambda m, x: (x / ROOT2).erf_().add_(1).mul_(x).mul_(0.5),
    transposed=lambda m, x: gelu(x.mT).mT.view(-1),
)
def test_gelu_is_recomposed(forward):
    outcome = check(GELU, forward, on_runtime=False)
    assert outcome.find("gelu") and not outcome.find(*ARITHMETIC)


def test_what_surrounds_a_gelu_stays():
    dynamic = ({1: Dim("tokens", max=9)},)
    outcome = check(GELU, lambda m, x: gelu(x * 2 + m.b) * m.w, dynamic_shapes=dynamic)
    assert outcome.find("gelu") and len(outcome.find("mul")) == 2


def gate_returned(m, x):
    gate = 1 + torch.erf(x / ROOT2)
    return 0.5 * x * gate, gate


def input_changes(m, x):
    y = x.sin()
    result = 0.5 * y
    gate = 1 + torch.erf(y / ROOT2)
    y.add_(1)
    return result * gate, y


@refusals(
    scale=(lambda m, x: x * 0.5 * (1 + torch.erf(x / 1.41)), "not x / sqrt(2)"),
    half=(lambda m, x: x * 0.499 * (1 + torch.erf(x / ROOT2)), "what follows"),
    one=(lambda m, x: x * 0.5 * (1.01 + torch.erf(x / ROOT2)), "what follows"),
    sign=(lambda m, x: x * 0.5 * (1 - torch.erf(x / ROOT2)), "what follows"),
    other_input=(lambda m, x: x.sin() * 0.5 * (1 + torch.erf(x / ROOT2)), "what follows"),
    vector=(lambda m, x: x * m.w * (1 + torch.erf(x / ROOT2)), "what follows"),
    gate_returned=(gate_returned, "also used elsewhere"),
    input_changes=(input_changes, "changed in place"),
)
def test_what_is_not_gelu_is_left_alone(forward, reason):
    remarks = check(GELU, forward, fires=False, on_runtime=False).remarks
    assert reason in remarks if reason else not remarks


def mean(x, axis=-1):
    return x.mean(axis, keepdim=True)


def normalized(x, axis=-1, power=2):
    centred = x - mean(x, axis)
    return centred / torch.sqrt(mean(centred**power, axis) + 1e-5)


def as_in_tensorflow(m, x):
    centre = mean(x)
    gain = torch.rsqrt(mean((centre - x).square()) + 1e-3) * m.w
    return x * gain + (m.b - centre * gain)


def with_sums(m, x):
    centred = x - x.sum(2, keepdim=True) / 8
    return centred * (1e-5 + (centred * centred).sum(2, keepdim=True) / 8) ** -0.5


def with_var(x, **settings):
    return (x - mean(x)) * (x.var(-1, keepdim=True, **settings) + 1e-5).rsqrt()


@cases(
    usual=lambda m, x: m.w * normalized(x) + m.b,
    bias_first=lambda m, x: (normalized(x) + m.b) * (1 + m.w),
    bias_alone=lambda m, x: normalized(x) - m.b,
    in_place=lambda m, x: normalized(x).mul_(m.w).add_(m.b),
    as_in_tensorflow=as_in_tensorflow,
    with_sums=with_sums,
    with_var=lambda m, x: with_var(x, unbiased=False),
    with_correction=lambda m, x: with_var(x, correction=0) * m.w,
    transposed=lambda m, x: normalized(x.mT).mT.view(-1),
)
def test_layer_norm_is_recomposed(forward):
    outcome = check(LAYER_NORM, forward, on_runtime=False)
    assert outcome.find("layer_norm") and not outcome.find(*ARITHMETIC)


def test_a_layer_norm_over_channels_is_recomposed():
    def forward(m, x):
        return (m.w[:, None, None] * normalized(x, 1) + m.b[:, None, None]).flatten(1)

    outcome = check(LAYER_NORM, forward, (2, 8, 8, 8), dynamic_shapes=({0: Dim("n", max=4)},))
    assert outcome.find("layer_norm") and not outcome.find(*ARITHMETIC)


def weight_on_another_axis(m, x):
    return normalized(x) * m.w[:, None]


def normalized_returned(m, x):
    y = normalized(x)
    return y * m.w, y


@cases(another_axis=weight_on_another_axis, returned=normalized_returned)
def test_a_product_that_is_not_the_norms_own_stays(forward):
    outcome = check(LAYER_NORM, forward, (2, 8, 8), on_runtime=False)
    assert outcome.find("layer_norm") and len(outcome.find("mul")) == 1


def variance(x, axis=-1):
    return mean((x - mean(x)) ** 2, axis)


@refusals(
    fourth_power=(lambda m, x: normalized(x, power=4), None),
    unbiased=(lambda m, x: with_var(x), "unbiased"),
    unbiased_by_flag=(lambda m, x: with_var(x, unbiased=True), "unbiased"),
    epsilon_outside=(lambda m, x: (x - mean(x)) / (variance(x).sqrt() + 1e-5), "no epsilon"),
    no_root=(lambda m, x: (x - mean(x)) / (variance(x) + 1e-5), "does not divide"),
    not_centred=(lambda m, x: x / (variance(x) + 1e-5).sqrt(), "does not divide"),
    two_axes=(lambda m, x: (x - mean(x)) / (variance(x, 1) + 1e-5).sqrt(), None),
    rank_5=(lambda m, x: normalized(x[None, None]), "up to rank 4"),
)
def test_what_is_not_layer_norm_is_left_alone(forward, reason):
    remarks = check(LAYER_NORM, forward, fires=False, on_runtime=False).remarks
    assert reason in remarks if reason else not remarks


@cases(
    divided=lambda m, x: x / (mean(x * x) + 1e-6).sqrt() * m.w,
    one_plus_weight=lambda m, x: x * (mean(x**2) + 1e-6).rsqrt() * (1 + m.w),
    no_weight=lambda m, x: x * (mean(x**2) + 1e-6).rsqrt(),
)
def test_a_float_rms_norm_is_one_that_the_backend_recomposes(forward):
    recomposer = pytest.importorskip("executorch.backends.qualcomm._passes").RecomposeRmsNorm()
    outcome = check(RMS_NORM, forward)
    recomposer.call(outcome.program.graph_module)
    assert outcome.find("rms_norm") and not outcome.find("mean")


@cases(
    already_so=lambda m, x: m.w * (x * (mean(x**2) + 1e-6).rsqrt()),
    quantized=lambda m, x: x / fake_quantize(mean(x * x) + 1e-6).sqrt(),
    fourth_power=lambda m, x: x / (mean(x**4) + 1e-6).sqrt(),
    first_axis=lambda m, x: x / (mean(x**2, 0) + 1e-6).sqrt(),
)
def test_other_norms_are_not_respelled(forward):
    check(RMS_NORM, forward, fires=False, on_runtime=False)
