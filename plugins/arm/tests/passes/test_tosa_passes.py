"""Each pass at the seam "tosa" saves cycles, and leaves the reference model's codes alone."""

import pytest
import torch
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from torch import nn

import et_passkit
from et_passkit.engine import op_name
from et_passkit.lowering.lowered import history_of
from et_passkit.testing import Case

U55, U85 = "arm:ethos-u55-128", "arm:ethos-u85-256"
CHANNELS_LAST = ["arm.channels_last_io"]


def sequence(name, make, sizes):
    return Case(name, lambda m, x: m.net(x), sizes, parts={"net": lambda: nn.Sequential(*make())})


def compiled(case, target, **options):
    """The plan's report, and the outputs for an input that is wider than the calibration's."""
    model, inputs = case.build()
    plan = et_passkit.plan(target, **options)
    edge, cost = et_passkit.measure(model, inputs, plan, quantizer="int8", validation=False)
    assert (cost.delegates, cost.cpu_operators) == (1, 0)
    torch.manual_seed(1)
    with et_passkit.simulator(edge) as simulator:
        assert simulator.is_simulated
        return plan.report, simulator(*(2 * torch.randn_like(x) for x in inputs))


def record(report, name):
    (found,) = [r for r in report.passes if r.name == f"arm.{name}" and r.scope == "delegate"]
    return found


def assert_exact_and_faster(name, case, target, enable=()):
    report, outputs = compiled(case, target, enable=enable)
    without, expected = compiled(case, target, enable=enable, disable=[f"arm.{name}"])
    assert record(report, name).verdict.status == "verified"
    assert report.cost.estimate < without.cost.estimate
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
    return report


def same_padded(channels):
    return [nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(channels, 16, 3, 2)]


@pytest.mark.parametrize(
    ("name", "target", "make", "sizes"),
    [
        ("pad_in_window", U55, lambda: same_padded(16), (1, 16, 16, 12)),
        (
            "pad_in_window",
            U85,
            lambda: [
                nn.Conv2d(16, 16, 1),
                nn.ReLU(),
                nn.ZeroPad2d((0, 1, 1, 0)),
                nn.MaxPool2d(3, 2),
            ],
            (1, 16, 16, 16),
        ),
        (
            "fit_kernels",
            U55,
            lambda: [nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(32, 32, 3, 2, groups=32)],
            (1, 32, 24, 24),
        ),
        ("fill_depthwise", U85, lambda: [nn.Conv2d(8, 8, 3, padding=1, groups=8)], (1, 8, 24, 24)),
        ("pack_columns", U55, lambda: [nn.Conv2d(3, 32, 7, 2, 3), nn.ReLU()], (1, 3, 32, 32)),
    ],
)
def test_a_respelled_layer_gives_the_same_codes(name, target, make, sizes):
    assert_exact_and_faster(name, sequence(name, make, sizes), target, CHANNELS_LAST)


def test_a_padded_input_is_interleaved_by_a_convolution():
    assert_exact_and_faster(
        "interleave_inputs", sequence("stem", lambda: same_padded(3), (1, 3, 32, 32)), U85
    )


@pytest.mark.parametrize("target", [U55, U85])
def test_a_channels_last_model_reaches_vela_as_convolutions_alone(target):
    model, inputs = sequence("stem", lambda: same_padded(3), (1, 3, 32, 32)).build()
    plan = et_passkit.plan(target, enable=CHANNELS_LAST)
    edge, _ = et_passkit.measure(model, inputs, plan, quantizer="int8")
    estimate = history_of(edge).unit.methods["forward"].estimate
    assert [op_name(cost.node) for cost in estimate.operators] == ["tosa.CONV2D"]
    assert plan.report.on_cpu == []
    assert plan.report.accuracy.sqnr_db > 35


def test_a_pad_of_another_value_stays():
    case = sequence(
        "ones", lambda: [nn.ConstantPad2d((0, 1, 0, 1), 1.0), nn.Conv2d(8, 8, 3)], (1, 8, 8, 8)
    )
    (remark,) = record(compiled(case, U55)[0], "pad_in_window").remarks
    assert "it is not zeros" in remark.text


def with_dead_channels(*rest):
    """Of the first layer's channels, 16 are off, 16 are stuck above zero, and 16 are alive."""
    first = nn.Conv2d(16, 48, 1)
    first.weight.data[:32] = 0
    first.bias.data[:16], first.bias.data[16:32] = -1, 0.4
    return [first, nn.ReLU(), *rest]


@pytest.mark.parametrize(
    ("rest", "kept"),
    [
        (lambda: [nn.Conv2d(48, 16, 1)], 16),
        (lambda: [nn.Conv2d(48, 16, 3, padding=1)], 32),  # Padding is no constant above zero.
        (lambda: [nn.Conv2d(48, 48, 3, groups=48), nn.MaxPool2d(2), nn.Conv2d(48, 8, 1)], 16),
        (lambda: [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10)], 16),
    ],
    ids=["pointwise", "padded", "depthwise", "pooled"],
)
def test_dead_channels_are_not_computed(rest, kept):
    case = sequence("dead", lambda: with_dead_channels(*rest()), (1, 16, 10, 10))
    report = assert_exact_and_faster("prune_channels", case, U55, CHANNELS_LAST)
    first = record(report, "prune_channels").hunks[0].after[0]
    # A constant that lies on a tie of the rounding stays.
    assert first.type in (f"int32[1, 10, 10, {count}]" for count in (kept, kept + 1))


def test_dead_channels_stay_where_the_output_shows_them():
    case = sequence("shown", with_dead_channels, (1, 16, 8, 8))
    assert not record(compiled(case, U55)[0], "prune_channels").changed


def _gated(m, x):
    image, mask = x.chunk(2, 1)
    return m.last(m.first(image) * mask.sigmoid()) + mask


def _cropped(m, x):
    inner = x[:, :, 8:24, 8:24]
    return m.first(x[:, :, 4:20, 4:20]) + inner, inner.sigmoid()


@pytest.mark.parametrize(
    ("forward", "sizes", "target"),
    [(_gated, (1, 32, 16, 16), U85), (_cropped, (1, 16, 32, 32), U55)],
)
def test_the_minimum_cut_spares_transposes_that_the_backend_leaves(forward, sizes, target):
    parts = dict.fromkeys(("first", "last"), lambda: nn.Conv2d(16, 16, 3, padding=1))
    assert_exact_and_faster("cut_transposes", Case("forks", forward, sizes, parts=parts), target)


def test_without_vela_to_judge_the_passes_are_off():
    partitioner = TOSAPartitioner(TosaCompileSpec("TOSA-1.0+INT"))
    assert not [step for step in et_passkit.plan(partitioner).steps if step.spec.seam]
