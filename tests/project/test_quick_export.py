"""Most tests run under ``quick_export``, so it must change no result."""

import pytest
import torch
from torch import nn

import et_passkit
from benchmarks.quick_export import quick_export

pytestmark = pytest.mark.end_to_end


def test_it_gives_the_program_that_users_get():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1), nn.BatchNorm2d(4)
    model, inputs = nn.Sequential(*layers).eval(), (torch.randn(1, 3, 8, 8),)

    def program():
        stock = {"quantizer": "int8", "calibration": [inputs], "only": [], "validation": False}
        return et_passkit.lower(model, inputs, "xnnpack", **stock).to_executorch().buffer

    expected = program()
    with quick_export():
        assert program() == expected
        assert program() == expected  # From its caches.
