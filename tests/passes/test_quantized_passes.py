"""Every pre-quant pass that is on by default, quantized beside stock by its vendor's quantizer."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

import et_passkit
from et_passkit import PassSpec
from et_passkit.engine import operand
from et_passkit.testing import Case, assert_quantizes_like_stock, trained
from support import HTP, U55, U85, swapping

pytestmark = pytest.mark.main_version
IMAGE, TOKENS = (1, 3, 16, 16), (1, 16, 16)


def case(forward, shape=IMAGE, **parts):
    return Case("", forward, shape, parts=parts)


def conv(*sizes, **options):
    return lambda: nn.Conv2d(*sizes, **options)


def linear(*sizes, **options):
    return lambda: nn.Linear(*sizes, **options)


def chain(*layers, shape=IMAGE):
    return case(lambda m, x: m.a(x), shape, a=lambda: nn.Sequential(*(make() for make in layers)))


def between(middle, first=None, channels=12):
    return case(
        lambda m, x: m.b(middle(m.a(x))),
        a=first or conv(3, 12, 3, padding=1),
        b=conv(channels, 8, 1),
    )


def uneven_norm():
    """Trained scales span an order of magnitude."""
    norm = trained(nn.LayerNorm(16))
    norm.weight.data = torch.logspace(-0.7, 0.7, 16)
    return norm


def attention(m, x, **how):
    q, k, v = m.a(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return m.b(functional.scaled_dot_product_attention(q, k, v, **how).transpose(1, 2).flatten(2))


def cached_attention(m, x):
    q, k, v = (y.unflatten(2, (2, 8)).transpose(1, 2) for y in m.a(x).chunk(3, 2))
    positions = torch.arange(16)
    m.keys[:, :, positions], m.values[:, :, positions] = k, v
    mask = torch.arange(24) <= positions[:, None]
    y = functional.scaled_dot_product_attention(q, m.keys, m.values, mask)
    return m.b(y.transpose(1, 2).flatten(2))


def to_depth(x, order=(1, 3, 5), columns=2):
    n, c, h, w = x.shape
    blocks = x.view(n, c, h // 2, 2, w // columns, columns).permute(0, *order, 2, 4)
    return blocks.reshape(n, -1, h // 2, w // columns)


def to_space(x):
    return x.view(1, 2, 2, 3, 16, 16).permute(0, 3, 4, 1, 5, 2).reshape(1, 3, 32, 32)


def shuffle(x):
    return x.view(1, 2, 6, 16, 16).transpose(1, 2).reshape(1, 12, 16, 16)


def with_one_channel_halved(y):
    y[:, 0] *= 0.5
    return y


def with_ones(x):
    return torch.cat([x, torch.ones(1, 1, 16, 16)], 1)


def two_branches(m, x):
    left, right = shuffle(torch.cat([m.a(x).relu(), 4 * m.b(x)], 1)).chunk(2, 1)
    return m.c(torch.cat([left, m.d(right)], 1))


def layer_norm(m, x):
    centred = (y := m.a(x)) - y.mean(-1, keepdim=True)
    return m.b(centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt())


def scaled_by_another_norm(m, x):
    return m.b(m.gain * (m.a(x) * (x.pow(2).mean(-1, keepdim=True) + 1e-2).rsqrt()))


def tiny_weights():
    layer = nn.Linear(16, 16, bias=False)
    layer.weight.data *= 1e-4
    return layer


MLP = {"a": linear(16, 16), "b": linear(16, 16)}
ATTENTION = {"a": linear(16, 48), "b": linear(16, 16)}
GATED = {"a": linear(16, 32), "b": linear(16, 16)}
CACHES = dict.fromkeys(("keys", "values"), lambda: torch.zeros(1, 2, 24, 8))
NORM = chain(conv(3, 8, 3), lambda: trained(nn.BatchNorm2d(8)), nn.ReLU)
CASES = [
    ("core.remove_redundant_ops", U55, between(lambda y: y.clone().relu())),
    ("core.fold_batch_norm", U55, NORM),
    (
        "core.fold_batch_norm",
        HTP,
        chain(linear(16, 16), lambda: trained(nn.BatchNorm1d(16)), shape=(16, 16)),
    ),
    (
        "core.fold_padding",
        U55,
        chain(lambda: nn.ZeroPad2d((0, 1, 0, 1)), conv(3, 3, 3, 2, groups=3)),
    ),
    ("core.fold_space_to_depth", "xnnpack", between(to_depth, channels=48)),
    (
        "core.fold_channel_shuffle",
        U55,
        case(two_branches, a=conv(3, 6, 1), b=conv(3, 6, 1), c=conv(12, 8, 1), d=conv(6, 6, 1)),
    ),
    ("core.split_linear", U55, case(attention, TOKENS, **ATTENTION)),
    ("core.hoist_slices", U55, case(lambda m, x: (x + m.b(m.a(x).relu()))[:, :2], TOKENS, **MLP)),
    ("core.fold_layer_norm_affine", U55, chain(uneven_norm, linear(16, 16), shape=TOKENS)),
    (
        "arm.drop_empty_masks",
        U55,
        case(lambda m, x: attention(m, x, attn_mask=torch.zeros(16, 16)), TOKENS, **ATTENTION),
    ),
    ("arm.expand_layer_norm", U55, chain(uneven_norm, shape=TOKENS)),
    ("arm.expand_layer_norm", U85, chain(uneven_norm, shape=TOKENS)),
    ("arm.expand_softmax", U55, chain(lambda: nn.Softmax(-1), shape=TOKENS)),
    ("arm.expand_softmax", U85, case(attention, TOKENS, **ATTENTION)),
    (
        "arm.flatten_pixels",
        U55,
        case(lambda m, x: m.a(x).flatten(2).transpose(1, 2), a=conv(3, 8, 1)),
    ),
    ("arm.gather_patches", U55, chain(conv(3, 8, 7, 4, 3))),
    (
        "arm.lower_1d_pools",
        U85,
        chain(
            lambda: nn.Conv1d(4, 32, 3),
            lambda: nn.AdaptiveAvgPool1d(2),
            nn.Flatten,
            linear(64, 32),
            shape=(1, 4, 202),
        ),
    ),
    ("arm.pack_pixels", U55, chain(conv(3, 8, 3, 2), nn.ReLU)),
    (
        "arm.pool_reductions",
        U85,
        case(lambda m, x: m.a(x).mean((2, 3)), a=conv(3, 32, 3, bias=False)),
    ),
    (
        "arm.pool_reductions",
        U85,
        case(lambda m, x: (m.a(x) - 0.5).relu().sum((2, 3)), a=conv(3, 32, 3)),
    ),
    ("arm.split_depth_to_space", U55, chain(conv(3, 12, 3), lambda: nn.PixelShuffle(2))),
    ("arm.transpose_inputs", U55, chain(conv(3, 8, 3))),
    ("arm.transpose_outputs", U55, chain(conv(3, 3, 1))),
    (
        "core.bound_masks",
        U55,
        case(lambda m, x: attention(m, x, is_causal=True), TOKENS, **ATTENTION),
    ),
    ("core.explicit_padding", HTP, chain(conv(3, 8, 4, padding="same"))),
    ("core.flatten_conv3d", U55, chain(lambda: nn.Conv3d(3, 8, 3), shape=(1, 3, 5, 8, 8))),
    (
        "core.respell_operators",
        HTP,
        between(lambda y: torch.stack([y, 3 * y], 2).flatten(1, 2), channels=24),
    ),
    ("core.functionalize_views", U55, between(with_one_channel_halved)),
    ("xnnpack.guard_softmax", "xnnpack", between(lambda y: y.softmax(-1))),
    (
        "xnnpack.split_projections",
        "xnnpack",
        case(lambda m, x: m.b(torch.mul(*m.a(x).chunk(2, -1))), TOKENS, **GATED),
    ),
    (
        "xnnpack.store_computed_weights",
        "xnnpack",
        between(torch.relu, lambda: weight_norm(nn.Conv2d(3, 12, 3))),
    ),
    ("xnnpack.fuse_attention", "xnnpack", case(cached_attention, TOKENS, **ATTENTION, **CACHES)),
    ("core.slice_padding", HTP, between(lambda y: functional.pad(y, (1, 2, 1, 2), "replicate"))),
    ("core.split_pools", U55, between(lambda y: functional.avg_pool2d(y, 4))),
    ("core.split_resizes", U55, between(lambda y: functional.interpolate(y, None, 2, "bilinear"))),
    ("core.split_transposed_conv", U55, chain(lambda: nn.ConvTranspose2d(3, 8, 4, 3))),
    ("core.store_constants", HTP, between(with_ones, channels=13)),
    ("qualcomm.guard_flat_planes", HTP, between(with_ones, channels=13)),
    (
        "qualcomm.guard_index_put",
        HTP,
        between(lambda y: y.index_put((torch.tensor([0]),) * 2, y[0, 1] / 8)),
    ),
    ("qualcomm.guard_prelu", HTP, between(lambda y: y.tanh().prelu(torch.linspace(-0.3, 0.7, 12)))),
    ("qualcomm.guard_clamp", HTP, between(lambda y: y.clamp(0.1, 2))),
    (
        "qualcomm.guard_joined_clamp",
        HTP,
        between(lambda y: torch.cat([functional.relu6(y), y], 2)),
    ),
    ("qualcomm.guard_pad", HTP, between(lambda y: torch.nn.functional.pad(y, (1, -1), value=-4))),
    ("qualcomm.guard_cumsum", HTP, between(lambda y: y.cumsum(-1))),
    ("qualcomm.guard_casts", HTP, between(lambda y: (y * 8).int().float())),
    ("qualcomm.guard_hadamard", HTP, chain(tiny_weights, shape=TOKENS)),
    (
        "qualcomm.guard_max_pool",
        HTP,
        between(
            lambda y: functional.max_pool2d(y, 3, 3, 1, ceil_mode=True)[..., :5, :5], conv(3, 12, 3)
        ),
    ),
    (
        "qualcomm.guard_rms_norm",
        HTP,
        case(scaled_by_another_norm, TOKENS, **MLP, gain=lambda: nn.Parameter(torch.rand(16))),
    ),
    ("qualcomm.lower_permute_rank", HTP, between(lambda y: to_depth(y, columns=4), channels=96)),
    ("qualcomm.recompose_channel_shuffle", HTP, between(shuffle)),
    ("qualcomm.recompose_depth_to_space", HTP, between(to_space, channels=3)),
    ("qualcomm.recompose_gelu", HTP, between(lambda y: y * 0.5 * (1 + (y / math.sqrt(2)).erf()))),
    ("qualcomm.recompose_layer_norm", HTP, case(layer_norm, TOKENS, **MLP)),
    ("qualcomm.recompose_pixel_unshuffle", HTP, between(to_depth, channels=48)),
    (
        "qualcomm.recompose_space_to_depth",
        HTP,
        between(lambda y: to_depth(y, (3, 5, 1)), channels=48),
    ),
    ("samsung.clamp_to_relu", "samsung", between(lambda y: y.clamp(0, 6))),
    ("samsung.guard_activation", "samsung", between(functional.hardtanh)),
    ("samsung.guard_activation", "samsung", chain(linear(16, 16), nn.Hardtanh, shape=TOKENS)),
]


def quantizer_of(target):
    """Samsung's and Qualcomm's quantizers run without the compilers that `lower` needs."""

    def samsung():
        from executorch.backends.samsung.quantizer.quantizer import EnnQuantizer, Precision

        quantizer = EnnQuantizer()
        quantizer.setup_quant_params(Precision.A8W8, is_per_channel=True)
        return quantizer

    def qualcomm():
        from et_passkit_qualcomm.toolchain.htp import Htp

        with (toolchain := Htp(et_passkit.Context("qualcomm", "sm8650"))).session():
            return toolchain.quantizer()

    return {"samsung": samsung, HTP: qualcomm}.get(target)


@pytest.mark.parametrize(("name", "target", "model"), CASES, ids=[name for name, *_ in CASES])
def test_a_pass_costs_at_most_one_decibel(name, target, model):
    figures = assert_quantizes_like_stock(
        name, *model.build(), target=target, quantizer=quantizer_of(target)
    )
    assert sorted(figures) == ["offset", "outliers", "signed", "sparse"]


# Stock keeps these layers in float, so the difference holds what int8 itself costs.
OUT_OF_FLOAT = {
    "core.expand_norms": between(functional.instance_norm),
    "core.select_median": between(lambda y: y.unflatten(-1, (4, 4)).median(-1).values),
}


@pytest.mark.parametrize("name", OUT_OF_FLOAT)
def test_a_layer_that_leaves_float_at_most_doubles_the_noise(name):
    figures = assert_quantizes_like_stock(name, *OUT_OF_FLOAT[name].build(), target=U55, limit_db=3)
    assert len(figures) == 4


def test_an_unrolled_layer_at_most_doubles_the_noise_of_arms_own():
    """Qualcomm's quantizer leaves the layer in float, so only Arm's has an int8 form to compare."""
    model = case(lambda m, x: m.a(x)[0], (1, 3, 16), a=lambda: nn.GRU(16, 16, batch_first=True))
    name = "core.unroll_recurrent"
    plan = et_passkit.plan(U55, only=[name], options={name: {"when": [""]}})
    assert len(assert_quantizes_like_stock(plan, *model.build(), limit_db=3)) == 4


LENGTH, BATCH = torch.export.Dim("length", min=8, max=16), torch.export.Dim("batch", max=4)
AT_ANY_SIZE = {
    "xnnpack.hoist_last_token": (
        case(lambda m, x: m.b(m.a(x).relu())[:, -1], TOKENS, **MLP),
        {1: LENGTH},
    ),
    "xnnpack.lift_signals": (
        chain(lambda: nn.Conv1d(16, 8, 3), nn.ReLU, shape=(2, 16, 16)),
        {0: BATCH, 2: LENGTH},
    ),
}


@pytest.mark.parametrize("name", AT_ANY_SIZE)
def test_a_pass_for_dynamic_sizes_costs_at_most_one_decibel(name):
    """It fires only on those, so both forms go through ``lower``."""
    built, sizes = AT_ANY_SIZE[name]
    model, inputs = built.build()
    batches = [
        (x,) for x in torch.randn(12, *built.input, generator=torch.Generator().manual_seed(0))
    ]
    options = {"quantizer": "int8", "calibration": batches[:8], "validation": batches[8:]}
    options["dynamic_shapes"] = (sizes,)
    stock, ours = (
        et_passkit.lower(model, inputs, "xnnpack", only=only, **options).report
        for only in ([], [name])
    )
    assert name in [record.name for record in ours.passes if record.changed]
    assert ours.cost.sqnr_db >= stock.cost.sqnr_db - 1


def test_no_default_pass_is_left_out():
    plans = map(et_passkit.plan, (U55, U85, "arm:ethos-u65-256", HTP, "samsung", "xnnpack"))
    default = {step.name for plan in plans for step in plan.steps if step.stage == "pre_quant"}
    apart = {*OUT_OF_FLOAT, "core.unroll_recurrent", "core.share_weight_scales"}
    apart |= set(AT_ANY_SIZE)
    apart.add("core.fold_pixel_scaling")  # It takes bytes; see test_cameras.py.
    apart.add("arm.guard_accumulation")  # Stock is wrong there; see test_index_guards.py.
    # Stock lowers neither a cache on an NPU nor torchao's weight-only model; see test_decoders.py.
    apart |= {"core.cache_as_ports", "xnnpack.store_weights"}
    assert default == {name for name, *_ in CASES} | apart


def test_a_pool_in_place_of_a_mean_is_caught():
    def pooled(node, edit):
        return edit.emit(lambda x: functional.avg_pool2d(x, 16).flatten(1), operand(node))

    model = case(lambda m, x: m.a(x).mean((2, 3)), a=conv(3, 32, 1, bias=False))
    with pytest.raises(AssertionError, match=r"signed inputs go from \d+\.\d to \d+\.\d dB"):
        assert_quantizes_like_stock(swapping("mean", pooled), *model.build(), target=U55)


def test_a_pass_that_does_not_fire_proves_nothing():
    with pytest.raises(AssertionError, match="no pass fired"):
        assert_quantizes_like_stock(
            PassSpec("a.b", lambda: lambda module: None), *NORM.build(), target=U55
        )
