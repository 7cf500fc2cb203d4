"""Cortex-M programs on QEMU. EXECUTORCH_SOURCE and CMSIS_NN_SOURCE name the two checkouts."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import et_passkit
from et_passkit.testing import Case
from support import U85

M55, M4 = "arm:cortex-m55", "arm:cortex-m4"
CHECKOUTS = {
    name.lower(): os.environ.get(name) for name in ("EXECUTORCH_SOURCE", "CMSIS_NN_SOURCE")
}
pytestmark = [
    pytest.mark.main_version,
    pytest.mark.skipif(not all(CHECKOUTS.values()), reason="no checkouts of the two"),
]
PARTS = {"a": lambda: nn.Conv2d(3, 8, 3), "b": lambda: nn.Linear(288, 10)}
NET = Case("", lambda m, x: m.b(m.a(x).relu().flatten(1)), (1, 3, 8, 8), parts=PARTS)


def lowered(model, inputs, target=M55, board=None, **options):
    data = {
        "quantizer": "int8",
        "calibration": [inputs],
        "target_options": CHECKOUTS | (board or {}),
    }
    return et_passkit.lower(model, inputs, target, **data | options)


def assert_bit_exact(model, inputs, *args, calls=1, **options):
    edges = [
        lowered(model, inputs, *args, simulator=name, **options)
        for name in ("qemu", "reference-kernels")
    ]
    with et_passkit.simulator(edges[0]) as actual, et_passkit.simulator(edges[1]) as expected:
        assert "QEMU" in actual.ran_on
        for _ in range(calls):
            torch.testing.assert_close(actual(*inputs), expected(*inputs), rtol=0, atol=0)


def ctest(edge, folder, *settings):
    et_passkit.write_firmware(edge, folder)
    sources = [f"-D{name.upper()}={path}" for name, path in CHECKOUTS.items()]
    (folder / "flatc").symlink_to(shutil.which("false"))  # Another package's must not be run.
    sources += [f"-DPYTHON={sys.executable}", f"-DCMAKE_PROGRAM_PATH={folder}"]
    toolchain = "-DCMAKE_TOOLCHAIN_FILE=qemu.cmake"
    subprocess.run(["cmake", "-B", "build", toolchain, *sources, *settings], cwd=folder, check=True)
    subprocess.run(["cmake", "--build", "build", "-j2"], cwd=folder, check=True)
    return subprocess.check_output(["ctest", "--test-dir", "build", "-V"], cwd=folder, text=True)


@pytest.mark.parametrize(
    ("target", "board"), [(M55, {}), (M4, {}), (M55, {"isa": "dsp"}), ("arm:cortex-m0plus", {})]
)
def test_each_instruction_set_is_bit_exact(target, board):
    assert_bit_exact(*NET.build(), target, board)


def test_rows_of_any_stride_and_padding_are_bit_exact():
    class Rows(nn.ModuleList):
        def forward(self, x):
            return [conv(x) for conv in self]

    torch.manual_seed(0)
    settings = itertools.product((1, 2, 5, 8), (1, 2, 3, 4), (0, 1, 2, 4))
    assert_bit_exact(Rows(nn.Conv1d(4, 3, *one) for one in settings), (torch.randn(1, 4, 22),))


def test_a_crop_runs():
    case = Case("", lambda m, x: functional.pad(m.a(x), (-1, -2, 0, 1)), (1, 3, 8, 8), parts=PARTS)
    assert_bit_exact(*case.build())


def test_the_count_is_exact_and_traced_and_tune_goes_by_it():
    def count(target):
        return lowered(*NET.build(), target, cost_model="instructions").report

    first, again, without_helium = count(M55), count(M55), count(M4)
    assert first.cost.unit == "instructions"
    assert first.cost.estimate == again.cost.estimate < without_helium.cost.estimate / 1.5
    assert first.profile[0].module == "a" and first.profile[0].estimate > first.cost.estimate / 2
    parts = {"a": lambda: nn.Conv2d(12, 8, 1)}
    case = Case("", lambda m, x: m.a(functional.pixel_unshuffle(x, 2)), (1, 3, 16, 16), parts=parts)
    tuning = et_passkit.tune(*case.build(), M55, quantizer="int8", target_options=CHECKOUTS)
    assert min(trial.cost.estimate for trial in tuning.trials) < tuning.stock.cost.estimate


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("state", torch.ones(1, 8))

    def forward(self, x):
        return self.state.copy_(self.layer(x + self.state)).topk(3)


def test_the_firmware_passes_its_test_with_the_reference_kernels_results(tmp_path):
    torch.manual_seed(0)
    model, inputs = Stream(), (torch.randn(1, 8),)
    frames = {"calibration": [inputs] * 4}
    assert_bit_exact(model, inputs, calls=3, **frames)
    said = ctest(lowered(model, inputs, simulator="reference-kernels", **frames), tmp_path)
    assert "PASSED" in said and said.count(": 0 of 3 elements differ") == 8


def test_an_ethos_u_program_loads_on_the_real_backend_and_says_that_it_was_not_run(tmp_path):
    options = {"target_options": {"memory_mode": "Dedicated_Sram_384KB"}}
    said = ctest(lowered(*NET.build(), U85, **options), tmp_path)
    assert "The program loads. It was not run" in said and "Skipped" in said
