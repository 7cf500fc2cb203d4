import pytest
import torch
from torch.nn import functional

from et_passkit.testing import Case, assert_pass

IMAGE = (2, 3, 5, 6)


def split(shape, how, **expectations):
    case = Case("", lambda m, x: functional.interpolate(x, **how), shape)
    expectations = {"options": {"when": [""]}, "target": "arm"} | expectations
    return assert_pass("core.split_resizes", *case.build(), on_runtime=False, **expectations)


@pytest.mark.parametrize(
    ("shape", "how", "means"),
    [
        (IMAGE, {"scale_factor": (3, 1.5)}, []),
        (IMAGE, {"scale_factor": 1.3}, []),
        (IMAGE, {"size": (2, 6), "mode": "nearest-exact"}, []),
        (IMAGE, {"size": (5, 6)}, []),
        ((1, 2, 300), {"size": 701}, ["linear"]),
        (IMAGE, {"scale_factor": (2, 3), "mode": "bilinear"}, ["convolution"]),
        ((1, 2, 1, 1), {"size": (9, 9), "mode": "bilinear"}, ["convolution"]),
        (IMAGE, {"scale_factor": 2, "mode": "bicubic"}, ["convolution"]),
        ((2, 3, 4, 3, 5), {"scale_factor": 2, "mode": "trilinear"}, ["convolution"]),
        (IMAGE, {"scale_factor": 2, "mode": "bilinear", "align_corners": True}, ["linear"]),
        (IMAGE, {"scale_factor": 1.1, "mode": "bilinear"}, ["linear"]),
        (IMAGE, {"size": (2, 3), "mode": "bilinear", "antialias": True}, ["linear"]),
        ((1, 2, 4), {"scale_factor": 32, "mode": "linear"}, ["linear"]),
    ],
    ids=str,
)
def test_each_resize_gets_its_cheapest_form(shape, how, means):
    outcome = split(shape, how)
    assert [name for name in ("convolution", "linear") if outcome.find(name)] == means


@pytest.mark.parametrize(
    ("target", "how", "fires"),
    [
        ("arm:ethos-u55-128", {"scale_factor": 2}, False),
        ("arm:ethos-u55-128", {"scale_factor": 3}, True),
        ("arm:ethos-u85-256", {"scale_factor": 2, "mode": "bilinear"}, False),
        ("qualcomm", {"scale_factor": 3}, False),
        ("qualcomm", {"scale_factor": 1.5}, True),
    ],
)
def test_a_resize_that_the_chip_takes_is_left_alone(target, how, fires):
    split((1, 3, 6, 6), how, target=target, options={}, fires=fires)


def test_a_result_that_is_changed_in_place_does_not_share_its_input():
    case = Case("", lambda m, x: (functional.interpolate(x, size=(5, 6)).relu_(), x + 1), IMAGE)
    outcome = assert_pass("core.split_resizes", *case.build(), target="arm")
    assert outcome.program.module()(torch.full(IMAGE, -3.0))[1].max() == -2
