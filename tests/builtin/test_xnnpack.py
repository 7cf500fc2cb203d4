"""What XNNPACK gets wrong or crashes on by itself, on the real runtime."""

import pytest
import torch
from executorch.runtime import Runtime
from torch import nn
from torch.export import Dim
from torch.nn import functional

import et_passkit
from et_passkit.testing import Case, assert_conforms, assert_pass, trained
from et_passkit.verification.noise import sqnr_db
from support import lower_on_example

LAST = torch.channels_last


def conv(inputs=3, outputs=8, kernel=3, **options):
    return lambda: nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


def case(name, forward, x=(1, 3, 12, 10), **parts):
    return Case(
        name, forward, x if callable(x) else lambda: torch.randn(x), parts={"a": conv()} | parts
    )


def channels_last(*sizes):
    return lambda: torch.randn(sizes).to(memory_format=LAST)


def shipped(built, **options):
    """The worst SQNR on the runtime, and the cost."""
    model, inputs = built
    edge = lower_on_example(model, inputs, "xnnpack", validation=False, **options)
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    (actual,) = program.load_method("forward").execute(inputs)
    return sqnr_db(model(*inputs).detach(), actual), edge.report.cost


def resized(factor):
    return lambda m, x: functional.interpolate(m.a(x), None, factor, "bilinear")


WHOLE = [
    case("softmax along the width", lambda m, x: m.a(x).softmax(-1)),
    case("softmax behind a pool", lambda m, x: functional.max_pool2d(x, 2).relu().softmax(3)),
    case("softmax behind a norm", lambda m, x: m.a(x).softmax(3), a=lambda: nn.BatchNorm2d(3)),
    case("resize by a fraction", resized(1.5), (1, 3, 11, 11)),
    case("resize down", resized((0.5, 0.7)), (2, 3, 11, 9)),
    case("photograph", lambda m, x: m.a(x), lambda: torch.randn(12, 10, 3).permute(2, 0, 1)[None]),
    case("one plane", lambda m, x: m.a(x), channels_last(1, 1, 10, 6), a=conv(1)),
    case("weights", lambda m, x: m.a(x).relu(), a=lambda: conv()().to(memory_format=LAST)),
    case(
        "depthwise weights and input",
        lambda m, x: m.a(x),
        channels_last(2, 3, 6, 5),
        a=lambda: conv(3, 3, groups=3)().to(memory_format=LAST),
    ),
    case("prelu of a signal", lambda m, x: m.a(x), (2, 4, 9), a=lambda: trained(nn.PReLU(4))),
    case("prelu of rows", lambda m, x: m.a(x), (2, 4), a=nn.PReLU),
    case("prelu of an image", lambda m, x: m.b(m.a(x)), b=nn.PReLU),
]


@pytest.mark.parametrize("model", WHOLE, ids=str)
def test_in_float_it_is_right_and_whole(model):
    db, cost = shipped(model.build())
    assert db > 100 and (cost.delegates, cost.cpu_operators) == (1, 0)


@pytest.mark.parametrize("quantizer", [None, "int8"])
@pytest.mark.parametrize(
    "after",
    [lambda y: y.softmax(1), lambda y: y.cumsum(2).sin(), lambda y: y.flatten(1).softmax(-1)],
    ids=["softmax", "cumsum", "flatten"],
)
def test_channels_last_reaches_no_portable_kernel(after, quantizer):
    model = case("", lambda m, x: after(m.a(x)), channels_last(2, 3, 6, 5))
    assert shipped(model.build(), quantizer=quantizer)[0] > (25 if quantizer else 100)


@pytest.mark.parametrize(
    "before", [lambda x: functional.pad(x, (2, 2)), lambda x: x + x.mean((0, 1))]
)
def test_a_quantized_result_is_channels_last_again(before):
    model = case("", lambda m, x: m.a(before(x)), channels_last(1, 3, 6, 5))
    assert shipped(model.build(), quantizer="int8")[0] > 30


def beside_its_copy(m, x):
    y = m.a(functional.pad(x + x.mean((0, 1)), (2, 2)))
    return y.clone(), y


@pytest.mark.parametrize("quantizer", [None, "int8"])
@pytest.mark.parametrize("x", [(1, 3, 6, 5), channels_last(1, 3, 6, 5)], ids=["rows", "last"])
def test_a_result_may_be_returned_beside_its_copy(x, quantizer):
    model, inputs = case("", beside_its_copy, x).build()
    edge = lower_on_example(model, inputs, "xnnpack", quantizer=quantizer)
    assert edge.report.accuracy.sqnr_db > (30 if quantizer else 100)


def test_a_copy_in_another_order_keeps_that_order():
    model = case("", lambda m, x: ((y := m.a(x)).contiguous(memory_format=LAST), y))
    assert_pass("xnnpack.guard_copies", *model.build(), scope="delegate")
    assert et_passkit.lower(*model.build(), "xnnpack").report.accuracy.sqnr_db > 100


def test_a_result_of_one_plane_has_no_order_to_restore():
    model = case(
        "",
        lambda m, x: functional.pixel_shuffle(m.a(x), 2),
        channels_last(1, 3, 6, 5),
        a=conv(3, 4),
    )
    assert shipped(model.build())[0] > 100


def test_a_program_that_was_exported_on_a_permuted_example_takes_rows():
    model, x = nn.Linear(5, 4).eval(), torch.randn(5, 3).T
    edge = et_passkit.lower(torch.export.export(model, (x,)), None, "xnnpack", validation=[(x,)])
    assert edge.report.io.inputs[0].dim_order == (0, 1) and edge.report.accuracy.sqnr_db > 100


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("core.contiguous_inside", case("", lambda m, x: m.a(x).relu(), channels_last(2, 3, 6, 5))),
        ("core.split_resizes", case("", resized(1.5))),
        ("xnnpack.guard_softmax", case("", lambda m, x: (x @ x.mT).softmax(-1))),
    ],
)
def test_what_it_gets_right_is_left_alone(name, model):
    assert_pass(name, *model.build(), target="xnnpack", fires=False)


def test_a_softmax_is_guarded_at_any_size():
    model, inputs = WHOLE[0].build()
    sizes = ({2: Dim("height", min=3, max=32), 3: Dim("width", min=3, max=32)},)
    other = [(torch.randn(1, 3, 7, 20),)]
    edge = et_passkit.lower(model, inputs, "xnnpack", dynamic_shapes=sizes, validation=other)
    assert edge.report.accuracy.sqnr_db > 100


def one_channel_filled(m, x):
    y = m.a(x)
    y.detach()[:, 0] = 2
    return y


def one_column_raised(m, x):
    y = m.a(x)
    y.transpose(2, 3)[..., 0].add_(1)
    return y


@pytest.mark.parametrize(
    ("guard", "forward"),
    [
        ("xnnpack.split_dequantize", one_channel_filled),
        ("xnnpack.guard_movements", one_column_raised),
        ("xnnpack.guard_movements", lambda m, x: functional.pad(m.a(x), (1, 0))),
    ],
)
def test_in_int8_it_runs_only_with_its_guard(guard, forward):
    model, options = case("", forward), {"quantizer": "int8"}
    hiding = ["xnnpack.fold_constants", "xnnpack.respell_floats"]  # They reword these models.
    for disable in ([], hiding):
        assert shipped(model.build(), **options, disable=disable)[0] > 30
    with pytest.raises(RuntimeError, match=r"Failed to load|execute\(\) failed"):
        shipped(model.build(), **options, disable=[guard, *hiding])


def beside_a_linear_layer(m, x):
    y = m.a(x).relu()
    return m.b(y) + m.c(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@pytest.mark.parametrize(("preset", "floor"), [("dynamic-w8", 35), ("dynamic-w4", 15)])
@pytest.mark.parametrize(
    "model",
    [
        case("two kernels", lambda m, x: torch.cat([m.a(x), m.b(x)], 1), b=conv(3, 4, 1)),
        case("permuted", beside_a_linear_layer, b=conv(8, 4), c=lambda: nn.Linear(8, 4)),
        case("along the width", lambda m, x: m.a(x) + m.b(x)[:, :1], b=lambda: nn.Linear(10, 10)),
        case("odd inputs", lambda m, x: m.a(x), (4, 15), a=lambda: nn.Linear(15, 8)),
    ],
    ids=str,
)
def test_dynamic_presets(model, preset, floor):
    assert shipped(model.build(), quantizer=preset)[0] > floor


@pytest.mark.parametrize("depth", [-1e4, -torch.inf])
def test_a_mask_does_not_set_the_scale_of_the_scores(depth):
    parts = dict.fromkeys("ab", lambda: nn.Linear(16, 16))
    parts["mask"] = lambda: torch.full((8, 8), depth).triu(1)
    model = case(
        "", lambda m, x: (m.a(x) @ m.b(x).mT / 4 + m.mask).softmax(-1) @ x, (1, 8, 16), **parts
    )
    assert shipped(model.build(), quantizer="int8")[0] > 25


def test_the_plugin_conforms():
    assert_conforms("xnnpack", graphs=4, cases=(), models=())
