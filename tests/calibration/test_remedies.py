"""What int8 does for a model that the vendor's quantizer harms."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import et_passkit
from et_passkit import PassError, PasskitError, PassSpec
from et_passkit.calibration import CalibratedPass
from et_passkit.testing import plan_of
from support import HTP, U55, needs_qnn, seeded

REMEDIES = ["core.equalize_channels", "core.fit_ranges", "core.correct_biases"]
GAINS = torch.tensor([16.0, 0.1, 0.1, 0.1] * 4)


class Uneven(nn.Module):
    """Quiet channels beside loud ones, which the second layer amplifies."""

    def __init__(self, between=functional.hardswish, groups=16):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3, 2), nn.Conv2d(16, 16, 3, groups=groups)
        self.gate, self.between = nn.Conv2d(16, 16, 1), between
        with torch.no_grad():
            self.first.weight *= GAINS.view(-1, 1, 1, 1)
            self.first.bias *= GAINS
            self.second.weight /= GAINS.view(-1, 1, 1, 1) if groups > 1 else GAINS.view(-1, 1, 1)
            self.gate.weight /= GAINS.view(-1, 1, 1)

    def forward(self, x):
        x = self.first(x)
        return self.second(self.between(self, x) if self.between in BLOCKS else self.between(x))


def excited(m, x):
    x = x.relu()
    return m.gate(x.mean((2, 3), keepdim=True)).sigmoid() * x


def residual(m, x):
    return x + m.gate(x.relu()) * 0.01


def pooled(m, x):
    return functional.pad(functional.max_pool2d(x.relu_(), 2), (1, 0, 0, 1))


BLOCKS = excited, residual, pooled


def lowered(model, batches, target="xnnpack", **options):
    options = {"quantizer": "int8", "calibration": batches[1:], "validation": batches[:1]} | options
    return et_passkit.measure(model, batches[0], target, **options)[0]


def records(edge):
    return {record.name: record for record in edge.report.passes}


@pytest.mark.parametrize(
    "target", ["xnnpack", U55, "arm:cortex-m55", pytest.param(HTP, marks=needs_qnn)]
)
@pytest.mark.main_version
def test_quiet_channels_survive_a_hardswish(target):
    edge = lowered(*seeded(Uneven, (1, 3, 32, 32)), target)
    assert edge.report.accuracy.sqnr_db > 25 and not edge.report.on_cpu
    verdict = records(edge)["core.equalize_channels"].verdict
    assert verdict.status == "verified" and "3 held-out batches" in verdict.detail


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize(
    "between", [functional.relu, functional.silu, nn.Hardswish(inplace=True), *BLOCKS]
)
@pytest.mark.filterwarnings("ignore::et_passkit.PasskitWarning")
def test_a_scale_passes_through(between, groups):
    model, batches = seeded(lambda: Uneven(between, groups), (1, 3, 24, 24))
    kept = copy.deepcopy(model.state_dict())
    ours, plain = (lowered(model, batches, disable=off) for off in ([], REMEDIES))
    assert records(ours)["core.equalize_channels"].verdict.status == "verified"
    assert ours.report.accuracy.sqnr_db > plain.report.accuracy.sqnr_db + 6
    torch.testing.assert_close(model.state_dict(), kept, rtol=0, atol=0)


@pytest.mark.parametrize(
    "between",
    [
        functional.relu6,
        lambda x: x.relu() + 1,
        lambda x: x * x,
        lambda x: x.relu().flip(1),
        lambda x: functional.pad(x, (1, 1), value=1.0),
        lambda x: x + x.mean(1, keepdim=True),
        lambda x: x.transpose(1, 2),
    ],
)
@pytest.mark.filterwarnings("ignore::et_passkit.PasskitWarning")
def test_no_scale_passes_where_it_would_change_the_meaning(between):
    edge = lowered(*seeded(lambda: Uneven(between), (1, 3, 33, 33)))
    assert records(edge)["core.equalize_channels"].is_idle


def test_a_healthy_model_keeps_its_bytes():
    def healthy():
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Hardswish(), nn.Conv2d(8, 8, 3, groups=8))

    model, batches = seeded(healthy, (1, 3, 16, 16))
    ours, plain = (lowered(model, batches, disable=off) for off in ([], REMEDIES))
    assert ours.to_executorch().buffer == plain.to_executorch().buffer
    assert all(records(ours)[name].is_idle for name in REMEDIES)


@pytest.mark.filterwarnings("ignore::et_passkit.PasskitWarning")
def test_a_quantizer_of_the_users_keeps_its_observers():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as own

    config = own.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = own.XNNPACKQuantizer().set_global(config)
    edge = lowered(*seeded(Uneven, (1, 3, 16, 16)), quantizer=quantizer)
    assert all(records(edge)[name].is_idle for name in REMEDIES)


class Nudge(CalibratedPass):
    def match(self, program, calibration):
        return dict.fromkeys(weight.layer for weight in calibration.weights(program))

    def run(self, draft, seen, calibration):
        for weight in calibration.weights(draft.program):
            weight.set_bias(weight.bias + 1e-4)


class Crash(Nudge):
    def run(self, draft, seen, calibration):
        raise KeyError("lost")


@pytest.mark.filterwarnings("ignore::et_passkit.PasskitWarning")
def test_remedies_that_gain_nothing_are_undone_and_say_so():
    model, batches = seeded(Uneven, (1, 3, 16, 16))
    spec = PassSpec("acme.nudge", Nudge, calibrated="quantized", remedy=True)
    plan = plan_of(spec, stage="pre_quant", target="xnnpack")
    edge, stock = lowered(model, batches, plan), lowered(model, batches, only=[])
    assert not records(edge)[spec.name].changed
    assert "the remedies take SQNR from" in str(records(edge)[spec.name].remarks[0])
    assert edge.to_executorch().buffer == stock.to_executorch().buffer


def test_a_remedy_that_crashes_is_named_and_reported():
    spec = PassSpec("acme.crash", Crash, calibrated="quantized", remedy=True)
    plan = plan_of(spec, stage="pre_quant", target="xnnpack")
    with pytest.raises(PassError, match=r"acme\.crash"):
        lowered(*seeded(Uneven, (1, 3, 16, 16)), plan)
    assert plan.report.passes[-1].verdict.status == "failed"


def test_a_remedy_needs_data():
    with pytest.raises(PasskitError, match="calibrated="):
        PassSpec("acme.nudge", Nudge, remedy=True)


@pytest.mark.filterwarnings("ignore::et_passkit.PasskitWarning")
def test_biases_take_up_the_mean_error():
    """All weights but one round to zero, and the inputs are far from zero."""

    def lossy():
        layer = nn.Linear(256, 8)
        layer.weight.data.fill_(0.003).diagonal().fill_(1.0)
        return layer

    model, batches = seeded(lossy, (16, 256))
    batches = [(0.2 * x + 1,) for (x,) in batches]
    ours, plain = (lowered(model, batches, disable=off) for off in ([], ["core.correct_biases"]))
    assert plain.report.accuracy.sqnr_db < 10 < 30 < ours.report.accuracy.sqnr_db


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU(), nn.Hardswish(inplace=True)])
@pytest.mark.filterwarnings("ignore::et_passkit.PasskitWarning")
def test_a_bias_follows_the_values_that_the_activation_lets_through(activation):
    """Rounding takes 0.77 from the sums that pass, and adds as much to those that are cut off."""

    def lossy():
        layers = nn.Sequential(nn.Linear(256, 8), activation)
        layers[0].weight.data.fill_(0.003).diagonal().fill_(4.0)
        return layers

    model, batches = seeded(lossy, (16, 256))
    signs = torch.tensor([1.0, -1.0] * 8)[:, None]
    batches = [(0.05 * x + signs,) for (x,) in batches]
    ours, plain = (lowered(model, batches, disable=off) for off in ([], ["core.correct_biases"]))
    assert plain.report.accuracy.sqnr_db < 18 < 28 < ours.report.accuracy.sqnr_db


@pytest.mark.filterwarnings("ignore::et_passkit.PasskitWarning")
def test_a_range_leaves_out_what_the_next_function_discards():
    def deep():
        layers = nn.Sequential(nn.Linear(16, 32), nn.Hardswish(), nn.Linear(32, 16))
        layers[0].bias.data[::2] = -300
        return layers

    model, batches = seeded(deep, (16, 16))
    ours, plain = (lowered(model, batches, disable=off) for off in ([], ["core.fit_ranges"]))
    assert plain.report.accuracy.sqnr_db < 15 < 30 < ours.report.accuracy.sqnr_db
