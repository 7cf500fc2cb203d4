"""Cortex-M without an NPU, on the backend's reference kernels."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import et_passkit
from et_passkit.testing import Case, assert_pass, assert_quantizes_like_stock
from support import lower_on_example, seeded

pytestmark = pytest.mark.main_version
M55 = "arm:cortex-m55"


@pytest.mark.parametrize(
    ("make", "order"),
    [
        (lambda: nn.Conv2d(3, 8, 3), torch.channels_last),
        (lambda: nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last), torch.channels_last),
        (lambda: nn.Conv2d(3, 8, 3, dilation=2), torch.contiguous_format),
        (lambda: nn.Conv2d(3, 3, 3, dilation=2, groups=3), torch.contiguous_format),
    ],
)
def test_a_convolution_gets_its_kernel_and_is_simulated(make, order):
    model, batches = seeded(make, (1, 3, 12, 10))
    example = (batches[0][0].to(memory_format=order),)
    data = {"calibration": batches[:8], "validation": batches[8:], "min_sqnr_db": 30}
    edge = et_passkit.lower(model, example, "arm:cortex-m55", quantizer="int8", **data)
    edge.to_executorch()
    assert edge.report.io.inputs[0].dim_order == example[0].dim_order()
    assert any("quantized" in name and "conv2d" in name for name in edge.report.firmware.kernels)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
def test_an_activation_may_be_joined_to_signed_values(activation):
    parts = {"a": lambda: nn.Sequential(nn.Conv2d(4, 4, 1), activation())}
    case = Case("", lambda m, x: torch.cat([m.a(x), x], 1), (1, 4, 6, 6), parts=parts)
    edge = lower_on_example(*case.build(), "arm:cortex-m55", quantizer="int8")
    edge.to_executorch()
    assert edge.report.accuracy.sqnr_db > 30
    assert any("quantized_conv2d" in name for name in edge.report.firmware.kernels)


def test_state_is_kept_from_call_to_call():
    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.held = nn.Linear(8, 8), nn.Module()
            self.held.register_buffer("state", torch.ones(1, 8))

        def forward(self, x):
            return self.held.state.copy_(self.layer(x + self.held.state)) * 2

    model, frames = seeded(Stream, (1, 8), 36)
    data = {"calibration": frames[:32], "validation": frames[32:], "min_sqnr_db": 20}
    edge = et_passkit.lower(model, frames[0], M55, quantizer="int8", **data)
    with et_passkit.simulator(edge) as run:
        assert not torch.equal(run(*frames[0]), run(*frames[0]))


def attention(m, x):
    return (x @ m.linear(x).transpose(1, 2) / 4).softmax(-1) @ m.linear(x)


@pytest.mark.parametrize(
    ("forward", "shape"),
    [(attention, (1, 6, 8)), (lambda m, x: m.b(m.a(x).sin() + x), (1, 3, 6, 6))],
)
def test_a_model_on_which_the_backends_own_order_of_passes_fails(forward, shape):
    parts = {"linear": lambda: nn.Linear(8, 8), **dict.fromkeys("ab", lambda: nn.Conv2d(3, 3, 1))}
    case = Case("", forward, shape, parts=parts)
    stages = lower_on_example(*case.build(), M55, quantizer="int8").report.accuracy.stages
    assert stages["backend"] > max(20, stages["quantization"] - 1)


@pytest.mark.parametrize(
    ("layer", "shape", "fires"),
    [
        (lambda: nn.Conv1d(4, 4, 8, 2, 4), (1, 4, 22), True),
        (lambda: nn.Conv1d(4, 4, 2, 4), (1, 4, 21), True),
        (lambda: nn.Conv2d(4, 4, (1, 3), (1, 2), (0, 1)), (1, 4, 1, 22), True),
        (lambda: nn.Conv1d(4, 4, 4, 2), (1, 4, 22), False),
        (lambda: nn.Conv1d(4, 4, 5, 1, 2), (1, 4, 22), False),
        (lambda: nn.Conv2d(4, 4, 3, 2, 1), (1, 4, 6, 6), False),
    ],
)
def test_a_strided_row_is_padded_first(layer, shape, fires):
    case = Case("", lambda m, x: m.a(x), shape, parts={"a": layer})
    assert_pass("arm.guard_strided_rows", *case.build(), target=M55, fires=fires)


@pytest.mark.parametrize(
    ("sides", "fires"),
    [((-1, 2, 0, -2), True), ((-1, -1), True), ((1, 0), False), ((-9, 9), False)],
)
def test_a_crop_becomes_a_slice(sides, fires):
    case = Case("", lambda m, x: nn.functional.pad(x, sides, value=2.0), (1, 2, 9, 9))
    assert_pass("arm.guard_crops", *case.build(), target=M55, fires=fires)


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
@pytest.mark.parametrize(("isa", "features"), [(None, "MVE DSP"), ("dsp", "DSP"), ("scalar", "")])
def test_the_header_stops_a_build_for_another_instruction_set(isa, features):
    case = Case("", lambda m, x: m.a(x), (1, 8), parts={"a": lambda: nn.Linear(8, 8)})
    edge = lower_on_example(*case.build(), M55, quantizer="int8", target_options={"isa": isa})
    edge.to_executorch()
    header = edge.report.to_header()
    assert 'MODEL_CMSIS_NN_VERSION "8.0.0"' in header
    for built in ("MVE DSP", "DSP", ""):
        command = ["cc", "-E", "-", *(f"-D__ARM_FEATURE_{name}" for name in built.split())]
        done = subprocess.run(command, input=header, capture_output=True, text=True)
        assert ("wrong unless its kernels" in done.stderr) == (built != features)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"isa": "mve"}, "has no mve. Set isa to scalar or dsp"),
        ({"cmsis_nn_source": "."}, "also needs a checkout of pytorch/executorch"),
        ({"executorch_source": ".", "cmsis_nn_source": "."}, "with its submodules"),
    ],
)
def test_options_that_cannot_work_are_refused(options, problem):
    with pytest.raises(et_passkit.PasskitError, match=problem):
        et_passkit.plan("arm:cortex-m4", target_options=options)


def test_qemu_says_what_it_needs():
    with pytest.raises(et_passkit.PasskitError, match="executorch_source and cmsis_nn_source"):
        et_passkit.lower(nn.ReLU(), (torch.ones(2),), M55, simulator="qemu")


@pytest.mark.parametrize("is_quantized", [False, True])
def test_layers_in_float_get_kernels_that_exist(is_quantized):
    def make():
        floats = (
            nn.Linear(8, 8),
            nn.SiLU(),
            nn.Linear(8, 8, False),
            nn.Hardswish(),
            nn.Hardsigmoid(),
        )
        return nn.Sequential(nn.Linear(8, 8), nn.Sequential(*floats))

    model, batches = seeded(make, (2, 3, 8))
    int8 = {"quantizer": "int8", "calibration": batches, "overrides": {"1": "float"}}
    edge = et_passkit.lower(model, batches[0], M55, **int8 if is_quantized else {})
    edge.to_executorch()
    assert not re.search("aten::(linear|silu|hard)", " ".join(edge.report.firmware.kernels))
    assert edge.report.accuracy.sqnr_db > (30 if is_quantized else 100)


@pytest.mark.parametrize("name", ["arm.guard_crops", "arm.guard_strided_rows"])
def test_a_guard_costs_no_accuracy(name):
    layers = lambda: nn.Sequential(nn.ZeroPad1d((-1, 2)), nn.Conv1d(4, 8, 8, 2, 4))  # noqa: E731
    case = Case("", lambda m, x: m.a(x), (1, 4, 64), parts={"a": layers})
    assert_quantizes_like_stock(name, *case.build(), target=M55)


def test_without_the_tosa_tools_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tosa_serializer", None)
    with pytest.raises(et_passkit.PasskitError, match=r"TOSA serializer is not installed.*ethos-u"):
        et_passkit.lower(nn.ReLU(), (torch.ones(2),), M55)
