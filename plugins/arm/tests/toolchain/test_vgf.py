"""The ``.pte`` on the runtime's VGF backend, through Arm's emulation layers and a Vulkan driver."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import et_passkit
from et_passkit import PasskitError
from support import seeded

VGF, IMAGE = "arm:vgf", (1, 3, 12, 12)
pytestmark = pytest.mark.main_version
needs_driver = pytest.mark.skipif(
    "VK_DRIVER_FILES" not in os.environ and not any(Path("/usr/share/vulkan/icd.d").glob("lvp*")),
    reason="no software Vulkan; make test-vgf installs one",
)


class Awkward(nn.Module):
    """Stock leaves the first two layers to the CPU, and the mask ruins its scores."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8, affine=True)
        self.project = nn.Linear(16, 16)

    def forward(self, x):
        x = functional.adaptive_max_pool2d(self.norm(self.conv(x)), 4).flatten(2)[None]
        return functional.scaled_dot_product_attention(*[self.project(x)] * 3, is_causal=True)


def lowered(make, target=VGF, quantizer=None, **options):
    model, batches = seeded(make, IMAGE, 6)
    data = {"calibration": batches[:4] if quantizer else None, "validation": batches[4:]}
    return et_passkit.lower(model, batches[0], target, quantizer=quantizer, **data | options)


def conv():
    return nn.Conv2d(3, 8, 3)


def assert_whole(edge, least_db, on="emulation layers"):
    cost, accuracy = edge.report.cost, edge.report.accuracy
    assert (cost.delegates, cost.cpu_operators) == (1, 0)
    assert on in accuracy.ran_on and accuracy.sqnr_db > least_db


@needs_driver
@pytest.mark.parametrize(("quantizer", "least_db"), [(None, 100), ("int8", 25)])
def test_awkward_layers_are_whole_and_right(quantizer, least_db):
    assert_whole(lowered(Awkward, quantizer=quantizer), least_db)


@needs_driver
def test_presets_mix_and_the_gpu_reads_bytes():
    class Camera(nn.Sequential):
        def forward(self, x):
            return super().forward(x.float() / 255)

    batches = [(torch.randint(256, IMAGE, dtype=torch.uint8),) for _ in range(2)]
    model, mix = Camera(conv(), nn.Conv2d(8, 4, 1)), {"overrides": {"1": "a16w8"}}
    edge = et_passkit.lower(model, batches[0], VGF, quantizer="int8", calibration=batches, **mix)
    assert_whole(edge, 25)


def test_its_partitioner_is_the_chip_and_the_reference_model_needs_no_driver():
    from executorch.backends.arm.vgf import VgfCompileSpec, VgfPartitioner

    edge = lowered(conv, VgfPartitioner(VgfCompileSpec()), "int8", simulator="tosa")
    assert edge.report.target == VGF
    assert_whole(edge, 30, on="TOSA reference model")


def test_without_a_driver_it_lowers_and_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "none.json"))
    accuracy = lowered(conv, validation=None).report.accuracy
    assert not accuracy.is_simulated and "mesa-vulkan-drivers" in accuracy.ran_on


def test_without_the_converter_it_says_what_to_install(monkeypatch):
    assert importlib.util.find_spec("model_converter")
    monkeypatch.setitem(sys.modules, "model_converter", None)
    with pytest.raises(PasskitError, match=r"model converter is not installed.*\[vgf\]"):
        lowered(conv)


def test_it_needs_no_vela():
    script = (
        "import sys; sys.modules['ethosu'] = None; import torch, et_passkit;"
        "inputs = (torch.ones(1, 4),); data = {'calibration': [inputs], 'validation': False};"
        "et_passkit.lower(torch.nn.Linear(4, 4), inputs, 'arm:vgf', quantizer='int8', **data)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_varying_sizes_are_refused():
    shapes = ({0: torch.export.Dim("batch", max=4)},)
    with pytest.raises(PasskitError, match="only fixed sizes"):
        et_passkit.lower(nn.Linear(4, 4), (torch.ones(2, 4),), VGF, dynamic_shapes=shapes)
