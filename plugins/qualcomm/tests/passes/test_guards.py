"""The guards keep the meaning. That they stop the backend's faults is in test_emulator.py."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from et_passkit.engine import op_name, operand
from et_passkit.testing import Case, assert_pass, fake_quantize

BOTH = pytest.mark.parametrize("stage", ["pre_quant", "post_quant"])
PARTS = {"w": lambda: nn.Parameter(torch.rand(8) + 0.5), "linear": lambda: nn.Linear(8, 8)}


def check(name, forward, sizes=(2, 5, 8), parts=PARTS, **options):
    return assert_pass(
        f"qualcomm.{name}", *Case("", forward, sizes, parts=parts).build(), **options
    )


def cases(**forwards):
    return pytest.mark.parametrize("forward", forwards.values(), ids=forwards)


def rsqrt_of_mean(x):
    return torch.rsqrt(x.mean(-1, keepdim=True) + 1e-6)


@BOTH
@cases(
    fourth_power=lambda m, x: m.w * (x * rsqrt_of_mean(x**4)),
    other_product=lambda m, x: m.w * (x * rsqrt_of_mean(x * x.tanh())),
    other_numerator=lambda m, x: m.w * (x.sin() * rsqrt_of_mean(x**2)),
    in_the_gap=lambda m, x: (x * rsqrt_of_mean(x.square())).relu_().mul_(m.w),
    layer_scale=lambda m, x: m.w * m.linear(x * rsqrt_of_mean(x * x)),
    vector_epsilon=lambda m, x: m.w * (x * ((x**2).mean(-1, keepdim=True) + m.w).rsqrt()),
)
def test_a_look_alike_of_rms_norm_is_hidden(forward, stage):
    (mean,) = check("guard_rms_norm", forward, stage=stage, on_runtime=False).find("mean")
    assert list(map(op_name, mean.users)) == ["unsqueeze"]


def test_a_quantized_look_alike_stays_quantized():
    def forward(m, x):
        mean = fake_quantize(fake_quantize(x.abs() ** 3, 4.0).mean(-1, keepdim=True), 4.0)
        return fake_quantize(x * fake_quantize((mean + 1).rsqrt(), 0.01)) * m.w

    outcome = check("guard_rms_norm", forward, dynamic_shapes=({1: Dim("tokens", max=9)},))
    assert op_name(operand(outcome.find("unsqueeze")[0])) == "dequantize"


@BOTH
@cases(
    qwen=lambda m, x: m.w * (x.float() * rsqrt_of_mean(x.float().pow(2))).type_as(x),
    llama=lambda m, x: x * rsqrt_of_mean(x * x) * m.w * m.w,
    no_weight=lambda m, x: x * rsqrt_of_mean(x**4),
)
def test_what_the_backend_reads_correctly_is_left_to_it(forward, stage):
    check("guard_rms_norm", forward, stage=stage, fires=False, on_runtime=False)


@pytest.mark.parametrize(
    ("forward", "added"),
    [
        (lambda m, x: x.int().float() + x, "trunc"),
        (lambda m, x: x.long().clone().type_as(x), "trunc"),
        (lambda m, x: x.relu().bool().float(), "ne"),
    ],
)
def test_a_lossy_cast_is_spelled_out(forward, added):
    assert check("guard_casts", forward).find(added)


@cases(
    single=lambda m, x: x.int() + 1,
    whole=lambda m, x: x.round().int().float(),
    widening=lambda m, x: (x > 0).int().float(),
)
def test_other_casts_are_left_alone(forward):
    check("guard_casts", forward, fires=False, on_runtime=False)


def weight(make):
    return {"w": lambda: nn.Parameter(make())}


@cases(
    linear=lambda m, x: functional.linear(x, m.w),
    matmul=lambda m, x: x @ m.w,
)
def test_a_small_weight_gets_a_bias(forward):
    outcome = check("guard_hadamard", forward, parts=weight(lambda: 1e-5 * torch.randn(8, 8)))
    assert outcome.find("linear")[0].args[2] is not None


def test_a_small_pointwise_convolution_gets_a_bias():
    parts = weight(lambda: 1e-5 * torch.randn(4, 4, 1, 1))
    outcome = check("guard_hadamard", lambda m, x: torch.conv2d(x, m.w), (1, 4, 3, 3), parts)
    assert outcome.find("convolution")[0].args[2] is not None


@pytest.mark.parametrize(
    "make",
    [lambda: torch.randn(2, 2), lambda: 1e-5 * torch.tensor([[1.0, 1.0], [1.0, -1.0]])],
    ids=["ordinary", "hadamard"],
)
def test_other_weights_get_no_bias(make):
    check("guard_hadamard", lambda m, x: x @ m.w, (3, 2), weight(make), fires=False)


def pool(x):
    return functional.max_pool2d(x, 2, 2, 1, ceil_mode=True)


@pytest.mark.parametrize(
    ("forward", "sizes", "pools"),
    [
        (lambda m, x: pool(x), (1, 2, 9, 9), 1),
        (lambda m, x: functional.max_pool2d(x, 3, 3, 1, ceil_mode=True), (1, 2, 8, 9), 2),
        (lambda m, x: functional.max_pool1d(x, 2, 2, 1, ceil_mode=True), (1, 2, 9), 1),
        (lambda m, x: fake_quantize(pool(fake_quantize(x))), (2, 9, 8), 1),
    ],
    ids=["overshoot", "one_axis_each_way", "1d", "unbatched_quantized"],
)
def test_a_max_pool_is_restated(forward, sizes, pools):
    assert len(check("guard_max_pool", forward, sizes).find("max_pool2d_with_indices")) == pools


@cases(
    resnet=lambda m, x: functional.max_pool2d(x, 3, 2, 1),
    no_overshoot=lambda m, x: functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    indices=lambda m, x: functional.max_pool2d(x, 2, 2, 1, ceil_mode=True, return_indices=True),
)
def test_other_max_pools_are_left_alone(forward):
    check("guard_max_pool", forward, (1, 2, 9, 9), fires=False, on_runtime=False)


@pytest.mark.parametrize(("fill", "fires"), [(0.5, True), (0.0, False)])
def test_a_flat_plane_is_tied_to_its_neighbour(fill, fires):
    parts = {"plane": lambda: torch.full((2, 1, 8, 8), fill)}
    case = Case("", lambda m, x: torch.cat([m.plane, x], 1), parts=parts)
    assert_pass("qualcomm.guard_flat_planes", *case.build(), fires=fires)


@pytest.mark.parametrize("accumulate", [False, True])
def test_the_new_values_of_an_index_put_carry_the_range_of_the_old(accumulate):
    case = Case("", lambda m, x: x.index_put((torch.tensor([1]),), x[0] / 9, accumulate))
    assert assert_pass("qualcomm.guard_index_put", *case.build()).find("amax")


def test_a_cache_keeps_its_index_put():
    def cached(m, x):
        return m.cache.index_put_((torch.tensor([1]),), x[0]) + 1

    case = Case("", cached, parts={"cache": lambda: torch.ones(2, 3, 8, 8)})
    assert_pass("qualcomm.guard_index_put", *case.build(), fires=False, on_runtime=False)


@pytest.mark.parametrize(
    ("forward", "fires"),
    [
        (lambda m, x: m.prelu(x), True),
        (lambda m, x: m.prelu(x[:, :, 0]), True),
        (lambda m, x: m.prelu(x[:, :, 0, 0]), False),
        (lambda m, x: m.prelu(m.conv(x)), False),
        (lambda m, x: functional.prelu(x, torch.tensor([0.1])), False),
    ],
)
def test_a_prelu_is_spelled_out_unless_its_channels_come_last(forward, fires):
    def prelu():
        layer = torch.nn.PReLU(3)
        layer.weight.data = torch.tensor([-0.3, 0.1, 0.7])
        return layer

    case = Case("", forward, parts={"prelu": prelu, "conv": lambda: torch.nn.Conv2d(3, 3, 1)})
    assert_pass("qualcomm.guard_prelu", *case.build(), fires=fires)


@pytest.mark.parametrize(
    ("forward", "fires"),
    [
        (lambda m, x: x.clamp(0.5, 2), True),
        (lambda m, x: x.clamp_min(0.1), True),
        (lambda m, x: x.clamp_max(-0.1), True),
        (lambda m, x: functional.hardtanh(x, -2, -1), True),
        (lambda m, x: x.clamp(0, 6), False),
        (lambda m, x: x.clamp(2, 1), False),
        (lambda m, x: x.int().clamp(1, 2), False),
    ],
)
def test_a_clamp_away_from_zero_gets_an_operator_for_that_limit(forward, fires):
    assert_pass("qualcomm.guard_clamp", *Case("", forward).build(), fires=fires)


@pytest.mark.parametrize(
    ("forward", "fires"),
    [
        (lambda m, x: torch.cat([x.clamp(0, 6), x]), True),
        (lambda m, x: torch.cat([x.clamp(max=1).flip(0), x]), True),
        (lambda m, x: torch.cat([x.sin().clamp_(0, 0.5), x.clamp(0, 6)]), True),
        (lambda m, x: torch.cat([x.clamp(0, 6).flip(0), x.sin().clamp(0, 6)]), False),
        (lambda m, x: torch.cat([x.clamp(min=0), x]), False),
        (lambda m, x: torch.cat([x.clamp(0, 6).sin(), x]), False),
    ],
)
def test_a_clamp_that_is_joined_to_other_values_gets_a_scale_of_its_own(forward, fires):
    assert_pass("qualcomm.guard_joined_clamp", *Case("", forward).build(), fires=fires)


@pytest.mark.parametrize(
    ("sides", "fill", "fires"),
    [
        ((-1, -2), 0, True),
        ((-1, 2, 1, -3), 0.5, True),
        ((1, 0, 0, 0, 0, 2), -4, True),
        ((1, 1), 0, False),
        ((1, 1), float("-inf"), False),
    ],
)
def test_a_padding_neither_crops_nor_fills(sides, fill, fires):
    case = Case("", lambda m, x: functional.pad(x, sides, value=fill))
    assert_pass("qualcomm.guard_pad", *case.build(), fires=fires)


@pytest.mark.parametrize(
    ("forward", "fires"),
    [
        (lambda m, x: x.cumsum(-1), True),
        (lambda m, x: x.cumsum(1).view(-1), True),
        (lambda m, x: (x > 0).cumsum(1), False),
        (lambda m, x: x.flatten().repeat(9).cumsum(0), False),
    ],
)
def test_a_running_sum_of_floats_becomes_a_linear_layer(forward, fires):
    assert_pass("qualcomm.guard_cumsum", *Case("", forward).build(), fires=fires)


def test_a_max_pool_is_given_its_stride():
    case = Case("", lambda m, x: functional.max_pool2d(x, 4))
    (pool,) = assert_pass("qualcomm.guard_max_pool", *case.build(), stage="pre_quant").find(
        "max_pool2d"
    )
    assert pool.args[2] == [4, 4]


@cases(
    linear=lambda m, x: functional.dropout(m.linear(x), training=False).tanh(),
    in_place=lambda m, x: (x @ x.mT).tanh_(),
)
def test_a_tanh_is_parted_from_a_product(forward):
    assert op_name(operand(check("guard_tanh", forward).find("tanh")[0])) == "mul"


def test_a_tanh_whose_write_shows_in_a_view_is_left_alone():
    def forward(m, x):
        row = (y := m.linear(x))[0]
        return y.tanh_() + row

    check("guard_tanh", forward, fires=False)
