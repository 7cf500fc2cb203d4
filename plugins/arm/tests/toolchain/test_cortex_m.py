"""Cortex-M without an NPU, on the backend's reference kernels."""

import pytest
import torch
from torch import nn

import et_passkit
from et_passkit.testing import Case
from support import lower_on_example, seeded

pytestmark = pytest.mark.main_version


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
