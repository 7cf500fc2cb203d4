"""Models that take a camera's bytes."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import et_passkit
from et_passkit import PasskitError
from et_passkit.testing import assert_pass
from et_passkit.verification.noise import sqnr_db
from support import HTP, U55, needs_qnn, operators

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
FOLD = "core.fold_pixel_scaling"


def by_plane(numbers):
    return torch.tensor(numbers).view(3, 1, 1)


def normalised(m, x):
    return (x.permute(0, 3, 1, 2).float() / 255 - m.mean) / m.std


class Camera(nn.Module):
    def __init__(self, prelude=normalised, width=16, **settings):
        super().__init__()
        torch.manual_seed(0)
        first = nn.Conv2d(3, width, 3, **{"stride": 2, "padding": 1} | settings)
        self.net, self.prelude = (
            nn.Sequential(first, nn.ReLU(), nn.Conv2d(width, 16, 3, 2, 1)),
            prelude,
        )
        self.register_buffer("mean", by_plane(MEAN))
        self.register_buffer("std", by_plane(STD))
        self.eval()

    def forward(self, x):
        return self.net(self.prelude(self, x))


def pixels(*shape, count=4):
    return [(torch.randint(256, shape, dtype=torch.uint8),) for _ in range(count)]


@pytest.mark.parametrize(
    ("prelude", "shape", "settings", "sums"),
    [
        (normalised, (1, 8, 10, 3), {}, 1),
        (normalised, (2, 8, 10, 3), {"padding": 0, "bias": False}, 0),
        (normalised, (1, 8, 10, 3), {"groups": 3, "width": 12}, 1),
        (normalised, (1, 8, 10, 3), {"padding": "same", "stride": 1}, 1),
        (
            lambda m, x: functional.pad(normalised(m, x), (0, 1, 0, 1)),
            (1, 8, 8, 3),
            {"padding": 0},
            1,
        ),
        (lambda m, x: (x / 255 - m.mean) / m.std, (2, 3, 8, 10), {}, 1),
        (lambda m, x: x.float().div_(127.5).sub_(1), (1, 3, 8, 8), {}, 1),
        (lambda m, x: x.permute(2, 0, 1)[None] * (1 / 255), (8, 8, 3), {}, 0),
    ],
)
@pytest.mark.parametrize("run", [1, 16])
def test_the_scaling_goes_into_the_first_layer(prelude, shape, settings, sums, run):
    options = {"options": {"pixels_at_once": run}, "on_runtime": False}
    outcome = assert_pass(FOLD, Camera(prelude, **settings), pixels(*shape)[0], **options)
    left = operators(outcome.program)
    assert {"add", "sub", "mul", "div"}.isdisjoint(left) and left.count("convolution") == 2 + sums


@pytest.mark.parametrize(
    "prelude",
    [
        lambda m, x: (x - 128).float(),
        lambda m, x: 1 / (x.float() + 1),
        lambda m, x: x.float() * torch.linspace(0, 1, 8),
        lambda m, x: x.float().div(4, rounding_mode="floor"),
        lambda m, x: (x / 2).to(torch.uint8).float(),
        lambda m, x: (y := x / 255) * y,
        lambda m, x: x * by_plane([1.0, 0.0, 1.0]),
    ],
)
def test_other_arithmetic_is_left_alone(prelude):
    plan = et_passkit.plan("xnnpack", only=[FOLD])
    plan.pre_quant(torch.export.export(Camera(prelude), pixels(1, 3, 8, 8)[0]))
    assert not plan.report.rewrites


@pytest.mark.main_version
def test_normalising_at_most_doubles_the_cycles():
    def cost(model, data):
        options = {"quantizer": "int8", "quantized_io": True, "calibration": data}
        return et_passkit.measure(model, data[0], U55, **options)[1]

    data = pixels(1, 64, 64, 3)
    ours = cost(Camera(), data)
    bare = cost(Camera(lambda m, x: x.permute(0, 3, 1, 2)), [(x.float(),) for (x,) in data])
    assert ours.estimate <= 2 * bare.estimate and ours.sqnr_db > 30 and not ours.cpu_operators


def as_floats(data):
    return [
        ((x.permute(0, 3, 1, 2).contiguous() / 255 - by_plane(MEAN)) / by_plane(STD),)
        for (x,) in data
    ]


@pytest.mark.parametrize("target", ["xnnpack", U55, pytest.param(HTP, marks=needs_qnn)])
def test_a_float_model_is_made_to_take_the_bytes(target):
    model, data = Camera(lambda m, x: x), pixels(1, 16, 24, 3)
    edge = et_passkit.lower(
        *(model, as_floats(data)[0], target),
        quantizer="int8",
        calibration=as_floats(data),
        camera=True,
        reader_options={"mean": MEAN, "std": STD},
    )
    assert (edge.report.io.inputs[0].dtype, edge.report.io.inputs[0].shape) == (
        "uint8",
        (1, 16, 24, 3),
    )
    assert sqnr_db(model(*as_floats(data)[0]), et_passkit.simulator(edge)(*data[0])) > 33


def test_modules_keep_their_names_behind_a_camera():
    model, data = Camera(lambda m, x: x), [(torch.rand(1, 3, 8, 8),)]
    options = {"quantizer": "int8", "calibration": data, "overrides": {"net.2": "float"}}
    edge = et_passkit.lower(model, data[0], "xnnpack", camera=True, **options)
    assert [choice.module for choice in edge.report.quantization.choices] == ["net.2"]


def test_data_that_no_pixels_give_is_refused():
    data = as_floats(pixels(1, 8, 8, 3))
    with pytest.raises(PasskitError, match=r"would be pixels from -\d+.*Give the mean and the std"):
        et_passkit.lower(
            Camera(lambda m, x: x),
            data[0],
            "xnnpack",
            quantizer="int8",
            calibration=data,
            camera=True,
        )


def test_a_camera_needs_an_image():
    with pytest.raises(PasskitError, match="one float32 image"):
        et_passkit.lower(nn.Linear(4, 4), torch.ones(1, 4), "xnnpack", camera=True)
