"""Layers that XNNPACK leaves to slow kernels end up in one delegate, and compute the same."""

import math
from dataclasses import replace

import pytest
import torch
from executorch.exir import to_edge
from torch import nn
from torch.export import Dim
from torch.export.experimental import _export_forward_backward
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

import et_passkit
from et_passkit.engine import Program
from et_passkit.testing import Case, assert_pass, trained
from et_passkit.verification.noise import sqnr_db

IMAGE, SIGNAL, TOKENS = (2, 4, 9, 10), (2, 4, 37), (2, 6, 16)
attend = functional.scaled_dot_product_attention


def case(name, forward, x=IMAGE, **parts):
    return Case(name, forward, x, parts=parts)


def chain(name, layers, x=IMAGE):
    return case(name, lambda m, x: m.a(x), x, a=lambda: trained(nn.Sequential(*layers())))


def conv(inputs=4, outputs=6, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, **options)


def between(name, forward, outputs=6):
    """Where XNNPACK stores the image channels-last."""
    parts = {"a": conv, "b": lambda: conv(outputs, 2, 1)}
    return case(name, lambda m, x: m.b(forward(m.a(x))), **parts)


def up(factor=2):
    return nn.Upsample(scale_factor=factor)


def lowered(model, *passes, **options):
    module, inputs = model.build()
    edge = et_passkit.lower(
        module, inputs, "xnnpack", dynamic_shapes=model.dynamic_shapes, validation=False, **options
    )
    changed = {record.name for record in edge.report.passes if record.changed}
    assert {f"xnnpack.{name}" for name in passes} <= changed
    return module, inputs, edge


def assert_same(module, edge, *calls):
    with et_passkit.simulator(edge) as run, torch.no_grad():
        for inputs in calls:
            torch.testing.assert_close(run(*inputs), module(*inputs), rtol=1e-4, atol=1e-4)


def as_rows(x):
    return functional.layer_norm(x.permute(0, 2, 3, 1), [6]).permute(0, 3, 1, 2)


def positions(m, x):
    return x + m.a(torch.arange(6)) * torch.arange(16).sin()


WHOLE = {
    "average_planes": [
        chain("groups", lambda: [conv(), nn.GroupNorm(2, 6), conv(6)]),
        chain("instances", lambda: [conv(), nn.InstanceNorm2d(6, affine=True), conv(6)]),
        chain("signal", lambda: [nn.GroupNorm(1, 4), nn.InstanceNorm1d(4)], SIGNAL),
        chain("volume", lambda: [nn.GroupNorm(2, 4, affine=False)], (1, 4, 3, 4, 5)),
        chain("features", lambda: [nn.GroupNorm(2, 16)], (3, 16)),
    ],
    "average_rows": [
        case("axes", lambda m, x: [x.mean(1), x.sum((1, 2)), x.mean((2, 3)), x.sum(0, True)]),
        chain("norm of planes", lambda: [conv(), nn.LayerNorm([7, 8]), conv(6)]),
    ],
    "split_depthwise": [
        chain("7x7", lambda: [conv(4, 4, 7, padding=3, groups=4), nn.ReLU()]),
        chain("unpadded", lambda: [conv(4, 4, (6, 8), stride=2, groups=4, bias=False)]),
        chain("dilated", lambda: [conv(4, 4, 11, padding=10, dilation=2, stride=(1, 3), groups=4)]),
        chain("signal", lambda: [nn.Conv1d(4, 4, 31, padding=15, groups=4)], SIGNAL),
    ],
    "fold_resizes": [
        chain("zeros", lambda: [up(), conv(padding=1), nn.SiLU(), conv(6)]),
        chain("reflected", lambda: [up(), conv(padding=1, padding_mode="reflect", bias=False)]),
        chain(
            "uneven", lambda: [up((2, 3)), nn.ReplicationPad2d((3, 0, 1, 2)), conv(4, 2, (4, 5))]
        ),
    ],
    "unfold_convolutions": [
        chain("wide patches", lambda: [conv(4, 32, (4, 8), stride=(4, 8))]),
        chain(
            "patches",
            lambda: [conv(4, 32, (2, 3), stride=(2, 3)), nn.ReLU(), conv(32, 32, 2, stride=2)],
        ),
        chain(
            "signal",
            lambda: [
                nn.Conv1d(32, 256, 3, 1, 2, 2),
                nn.GELU(),
                nn.Conv1d(256, 256, 4, 3, 1, bias=False),
            ],
            (2, 32, 21),
        ),
    ],
    "slice_picks": [
        between("roll", lambda x: x.roll((2, -1), (1, 3))),
        between("pads", lambda x: functional.pad(x, (2, 1, 0, 3), "reflect")),
        between("resize", lambda x: up((2, 3))(x)),
        between("strides", lambda x: x[:, 1::2, ::3, 2:7:2], 3),
        chain("repeats", lambda: [up(3)], SIGNAL),
    ],
    "respell_floats": [
        between("softmax", lambda x: x.softmax(1)),
        between("split", lambda x: math.prod(x.split([2, 2, 2], 1)), 2),
        between("pool", lambda x: functional.avg_pool2d(x, 3, 2, 1)),
        case("select", lambda m, x: x[:, -1].exp().reciprocal().unsqueeze(1).expand(-1, 3, -1, -1)),
    ],
    "fold_constants": [case("positions", positions, TOKENS, a=lambda: nn.Embedding(9, 16))],
    "sink_permutes": [
        between("gate", lambda x: functional.silu(as_rows(x)) * 2.0),
        case("rows", lambda m, x: up()(x) * m.a, (1, 4, 9, 10), a=lambda: torch.randn(18, 1)),
    ],
    "cancel_transposes": [between("norm", as_rows)],
    "keep_channels_last": [between("scale", lambda x: x * torch.arange(6.0).view(6, 1, 1) + 1)],
    "linear_products": [
        case("tied", lambda m, x: m.a(x) @ m.a.weight.T, TOKENS, a=lambda: nn.Linear(16, 16))
    ],
    "store_computed_weights": [
        chain("weight norm", lambda: [weight_norm(nn.Conv1d(4, 4, 3))], SIGNAL),
        case(
            "cross attention",
            lambda m, x: m.a(x.relu(), x, x.tanh(), need_weights=False)[0],
            TOKENS,
            a=lambda: nn.MultiheadAttention(16, 2, batch_first=True),
        ),
    ],
    "plain_softmax": [
        case("no mask", lambda m, x: attend(x, x, x)),
        case("causal", lambda m, x: attend(x, x, x, is_causal=True)),
        case("first row hidden", lambda m, x: attend(x, x, x, torch.ones(9, 9).tril(-1) > 0)),
    ],
}


@pytest.mark.parametrize(
    ("name", "model"), [(name, one) for name, some in WHOLE.items() for one in some], ids=str
)
def test_it_is_one_delegate_and_right(name, model):
    module, inputs, edge = lowered(model, name)
    assert (edge.report.cost.delegates, edge.report.cost.cpu_operators) == (1, 0)
    assert_same(module, edge, inputs)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("average_planes", chain("batch", lambda: [nn.BatchNorm2d(4, track_running_stats=False)])),
        ("average_rows", case("apart", lambda m, x: x.mean((1, 3)))),
        ("split_depthwise", chain("5x5", lambda: [conv(4, 4, 5, groups=4)])),
        ("split_depthwise", chain("multiplier", lambda: [conv(4, 8, 7, groups=4)])),
        ("fold_resizes", chain("far", lambda: [up(), nn.ReflectionPad2d(2), conv(4, 2, 5)])),
        ("fold_resizes", chain("fraction", lambda: [up(2.5), conv()])),
        ("fold_resizes", chain("pointwise", lambda: [up(), conv(kernel=1)])),
        ("unfold_convolutions", chain("narrow", lambda: [nn.Conv1d(4, 32, 3)], SIGNAL)),
        ("slice_picks", chain("fraction", lambda: [up(1.5)])),
        (
            "fold_constants",
            case("large", lambda m, x: x + m.a.expand(600, 600), (1,), a=lambda: torch.ones(1)),
        ),
        ("plain_softmax", case("any scores", lambda m, x: torch.ops.aten._safe_softmax(x, -1))),
    ],
    ids=str,
)
def test_a_near_miss_stays(name, model):
    assert_pass(f"xnnpack.{name}", *model.build(), fires=False, on_runtime=False)


def test_a_constant_that_is_too_large_to_store_is_named():
    model = case("", lambda m, x: x + m.a.expand(600, 600), (1,), a=lambda: torch.ones(1))
    report = et_passkit.lower(*model.build(), "xnnpack", only=["xnnpack.fold_constants"]).report
    (remark,) = (remark for record in report.passes for remark in record.remarks)
    assert remark.text == "not stored: it has 1,440,000 bytes"


HEIGHT, WIDTH, BATCH = Dim("height", min=8, max=20), Dim("width", min=8, max=20), Dim("n", max=4)


@pytest.mark.parametrize(
    ("name", "model", "other"),
    [
        ("average_planes", WHOLE["average_planes"][0], {2: HEIGHT, 3: WIDTH}),
        ("average_planes", WHOLE["average_planes"][1], {0: BATCH}),
        ("average_rows", between("norm", as_rows), {2: HEIGHT}),
        ("split_depthwise", WHOLE["split_depthwise"][0], {0: BATCH, 2: HEIGHT, 3: WIDTH}),
        ("slice_picks", between("resize", up()), {0: BATCH}),
        (
            "lift_signals",
            chain("signal", lambda: [nn.Conv1d(4, 4, 3), nn.ReLU()], (2, 4, 9)),
            {0: BATCH, 2: WIDTH},
        ),
    ],
    ids=lambda item: "" if isinstance(item, dict) else str(item),
)
def test_it_holds_at_other_sizes(name, model, other):
    module, (x,), edge = lowered(replace(model, dynamic_shapes=(other,)), name)
    assert not {"conv1d", "native_group_norm"} & {remark.operator for remark in edge.report.on_cpu}
    ends = [
        [
            getattr(other[axis], end) or 1 if axis in other else size
            for axis, size in enumerate(x.shape)
        ]
        for end in ("max", "min")
    ]
    assert_same(module, edge, *((torch.randn(sizes),) for sizes in ends))


class Masked(nn.Module):
    def forward(self, x, mask):
        return attend(y := attend(x, x, x, mask), y, y, mask)


@pytest.mark.parametrize("kind", ["booleans", "floats", "padding", "dynamic"])
def test_a_row_that_is_wholly_hidden_gives_zeros(kind):
    def inputs(length):
        shown = torch.rand(2, 1, 1 if kind == "padding" else length, length) > 0.4
        shown[1, :, 0] = False
        added = torch.randn(shown.shape).masked_fill(~shown, -math.inf)
        return torch.randn(2, 3, length, 8), added if kind == "floats" else shown

    length = Dim("length", min=2, max=12)
    shapes = ({2: length}, {2: length, 3: length}) if kind == "dynamic" else None
    edge = et_passkit.lower(Masked(), inputs(5), "xnnpack", dynamic_shapes=shapes)
    assert [remark.operator for remark in edge.report.on_cpu].count("any") == 1
    assert_same(Masked(), edge, call := inputs(11 if shapes else 5))
    assert not Masked()(*call)[1, :, 0].any()


@pytest.mark.parametrize(
    ("norm", "sizes"),
    [
        (nn.GroupNorm(2, 4), (1, 4, 300, 300)),
        (nn.InstanceNorm2d(4), (2, 4, 200, 250)),
        (nn.LayerNorm(768), (5, 768)),
        (nn.LayerNorm(96), (200, 96)),
    ],
    ids=["groups", "instances", "wide rows", "many rows"],
)
def test_a_norm_of_large_values_is_as_exact_as_pytorch(norm, sizes):
    edge = et_passkit.lower(norm, (torch.randn(sizes),), "xnnpack", validation=False)
    assert edge.report.cost.cpu_operators == 0
    with et_passkit.simulator(edge) as run, torch.no_grad():
        for x in (torch.randn(sizes) + 1e4, torch.randn(sizes) * 1e12):
            ours, theirs, exact = run(x), norm.float()(x), norm.double()(x.double())
            assert sqnr_db(exact, ours) > min(sqnr_db(exact, theirs) - 3, 100)


QUANTIZED = {
    "split_depthwise": chain(
        "", lambda: [conv(), conv(6, 6, (8, 6), padding=3, groups=6), conv(6)]
    ),
    "average_planes": WHOLE["average_planes"][0],
    "slice_picks": between("", lambda x: functional.pad(x, (1,) * 4, "reflect")[:, :, ::2]),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_between_int8_layers_it_loses_nothing(name):
    module, inputs = QUANTIZED[name].build()
    batches = [(8 * x,) for x in torch.randn(6, *IMAGE, generator=torch.Generator().manual_seed(0))]
    options = {"quantizer": "int8", "calibration": batches[:4], "validation": batches[4:]}
    without, ours = (
        et_passkit.lower(module, inputs, "xnnpack", disable=disable, **options).report
        for disable in ([f"xnnpack.{name}"], [])
    )
    assert f"xnnpack.{name}" in [record.name for record in ours.passes if record.changed]
    assert (ours.cost.delegates, ours.cost.cpu_operators) == (1, 0)
    assert ours.cost.sqnr_db > without.cost.sqnr_db - 0.2


def test_a_tied_head_is_stored_once_and_quantized_by_a_dynamic_preset():
    model = case(
        "",
        lambda m, ids: m.a(ids).tanh() @ m.a.weight.T,
        lambda: torch.arange(6)[None],
        a=lambda: nn.Embedding(2000, 64),
    )
    for name, preset, width in (("linear", None, 4), ("quantize", "dynamic-w8", 1)):
        *_, edge = lowered(model, f"{name}_products", quantizer=preset)
        assert len(edge.to_executorch().buffer) < 1.3 * width * 2000 * 64


@pytest.mark.parametrize(
    "model",
    [
        chain("volume", lambda: [nn.MaxPool3d(2), nn.AdaptiveAvgPool3d(2)], (1, 2, 6, 6, 8)),
        chain("adaptive", lambda: [nn.AdaptiveMaxPool2d(3)]),
        case("median", lambda m, x: x.median(-1).values.round(decimals=1)),
    ],
    ids=str,
)
def test_an_operator_that_the_runtime_lacks_is_restated(model):
    module, inputs, edge = lowered(model)
    assert_same(module, edge, inputs)


def test_a_weight_that_the_device_trains_is_no_constant():
    model = case("", lambda m, x: (x * m.a.exp()).sum(), a=lambda: nn.Parameter(torch.ones(10)))
    program, plan = torch.export.export(*model.build()), et_passkit.plan("xnnpack")
    for given, is_computed in ((program, False), (_export_forward_backward(program), True)):
        edge = plan.transform(to_edge(given))
        assert bool(Program(edge.exported_program()).find({"exp"})) == is_computed
