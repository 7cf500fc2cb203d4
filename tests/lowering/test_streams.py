"""Models whose state carries on from frame to frame, in a buffer or through ports."""

import copy

import pytest
import torch
from torch import nn

import et_passkit
from et_passkit import PasskitError
from et_passkit.verification.noise import sqnr_db
from support import HTP, U55, needs_qnn


class NoiseFloor(nn.Module):
    """Each update of the running mean is below half a step of 8 bits."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(16, 8)
        self.register_buffer("floor", torch.zeros(1, 16))

    def forward(self, x):
        self.floor.copy_(floor := 0.995 * self.floor + 0.005 * x)
        return self.out(x - floor)


class FloorAsPort(nn.Module):
    def forward(self, x, floor):
        floor = 0.995 * floor + 0.005 * x
        return x - floor, floor


class Cell(nn.Module):
    def __init__(self, kind=nn.GRUCell):
        super().__init__()
        self.cell, self.out = kind(16, 32), nn.Linear(32, 8)

    def forward(self, x, *state):
        state = self.cell(x, state) if len(state) > 1 else (self.cell(x, *state),)
        return self.out(state[0]), *state


def levels():
    return [(level + 0.3 * torch.randn(1, 16),) for level in (2.0, 1.0) for _ in range(300)]


def lowered(model, frames, target, **options):
    options = {"quantizer": "int8", "calibration": frames} | options
    return et_passkit.lower(model.eval(), frames[0], target, **options)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("target", ["xnnpack", U55, pytest.param(HTP, marks=needs_qnn)])
@pytest.mark.main_version
def test_slow_state_does_not_drift(target):
    model, stream = NoiseFloor(), levels()
    edge = lowered(model, levels(), target)
    runs = copy.deepcopy(model), et_passkit.simulator(edge)
    expected, actual = (torch.cat([run(*frame) for frame in stream])[-100:] for run in runs)
    assert sqnr_db(expected, actual) > 25
    assert edge.report.state_kernels["copy"] == 1 and "state costs" in str(edge.report)


def test_the_check_plays_a_run_of_frames_and_shows_the_drift():
    edge = lowered(NoiseFloor(), levels(), "xnnpack", disable=["core.widen_state"], min_sqnr_db=0)
    accuracy = edge.report.accuracy
    assert accuracy.batches == 600 and accuracy.late_sqnr_db < 20
    assert "in the last quarter" in accuracy.summary


def test_state_in_ports_is_measured_in_a_closed_loop_and_widened():
    frames = [(x, torch.zeros(1, 16)) for (x,) in levels()]
    ours, plain = (
        lowered(FloorAsPort(), frames, "xnnpack", feedback={1: 1}, disable=off, min_sqnr_db=-20)
        for off in ([], ["core.widen_state"])
    )
    assert plain.report.accuracy.late_sqnr_db < 20 < 28 < ours.report.accuracy.late_sqnr_db


@pytest.mark.parametrize(
    ("kind", "target"), [(nn.GRUCell, U55), (nn.LSTMCell, U55), (nn.GRUCell, "xnnpack")]
)
@pytest.mark.main_version
def test_firmware_can_copy_the_codes_of_state(kind, target):
    model, zeros = Cell(kind), [torch.zeros(1, 32)] * (1 + (kind is nn.LSTMCell))
    feedback = {k: k for k in range(1, len(zeros) + 1)}
    frames = [(x, *zeros) for x in torch.randn(140, 1, 16)]
    edge = lowered(model, frames[:120], target, feedback=feedback, quantized_io=True)
    io, run, pairs = edge.report.io, et_passkit.simulator(edge), []
    for k in feedback:
        taken, made = io.inputs[k], io.outputs[k]
        assert (taken.scale, taken.zero_point, taken.fed_by) == (made.scale, made.zero_point, k)
    exact = state = zeros
    for x, *_ in frames[120:]:
        (expected, *exact), (actual, *state) = model(x, *exact), run(x, *state)
        pairs.append((expected, actual))
    assert sqnr_db(*map(torch.cat, zip(*pairs, strict=True))) > 25
    edge.to_executorch()
    assert "#define M_INPUT1_FED_BY_OUTPUT 1" in edge.report.to_header("m")
    if target == U55:
        assert not edge.report.on_cpu and not edge.report.state_kernels


def test_a_saved_plan_keeps_the_feedback(tmp_path):
    model, frames = Cell(), [(x, torch.zeros(1, 32)) for x in torch.randn(8, 1, 16)]
    first = lowered(model, frames, plan := et_passkit.plan("xnnpack"), feedback={-1: -1})
    et_passkit.save_plan(plan, tmp_path / "plan.toml")
    again = lowered(model, frames, et_passkit.load_plan(tmp_path / "plan.toml"))
    assert again.report.io.inputs[1].fed_by == 1
    assert again.to_executorch().buffer == first.to_executorch().buffer


@pytest.mark.parametrize(
    ("feedback", "message"),
    [
        ([1, 1], "input position: output position"),
        ({"h": 1}, "input position: output position"),
        ({2: 1}, "input 2, which is no tensor"),
        ({1: 5}, "output 5, which is no tensor"),
        ({1: 0}, r"\[1, 8\] and the other torch.float32\[1, 32\]"),
    ],
)
def test_wrong_feedback_is_refused(feedback, message):
    with pytest.raises(PasskitError, match=message):
        lowered(Cell(), [(torch.randn(1, 16), torch.zeros(1, 32))], "xnnpack", feedback=feedback)


def test_one_tensor_may_stand_for_two_inputs_of_the_example():
    model, zeros = Cell(nn.LSTMCell).eval(), torch.zeros(1, 32)
    edge = et_passkit.lower(model, (torch.randn(1, 16), zeros, zeros), "xnnpack")
    inputs = torch.randn(1, 16), torch.randn(1, 32), torch.randn(1, 32)
    torch.testing.assert_close(et_passkit.simulator(edge)(*inputs), model(*inputs))
