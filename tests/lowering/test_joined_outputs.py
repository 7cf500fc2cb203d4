"""A detector joins pixel boxes and scores in one output."""

import pytest
import torch
from torch import nn

import et_passkit
from et_passkit import AccuracyError, PassError, PasskitError, Report
from et_passkit.verification.noise import sqnr_db
from support import HTP, U55, U85, needs_qnn, seeded

ON_HTP = pytest.param(HTP, marks=needs_qnn)


class Detector(nn.Module):
    def __init__(self, pixels=320, tail=lambda y: y):
        super().__init__()
        self.box, self.score = nn.Conv2d(3, 4, 4, 4), nn.Conv2d(3, 4, 4, 4)
        self.pixels, self.tail = pixels, tail

    def forward(self, x):
        boxes = self.box(x).flatten(2).sigmoid() * self.pixels
        return self.tail(torch.cat([boxes, (3 * self.score(x) - 2).flatten(2).sigmoid()], 1))


def lowered(target, make=Detector, **options):
    model, batches = seeded(make, (1, 3, 32, 32), 6)
    edge = et_passkit.lower(
        model, batches[0], target, quantizer="int8", calibration=batches[1:], **options
    )
    return edge, model(*batches[0]), et_passkit.simulator(edge)(*batches[0])


@pytest.mark.parametrize("target", ["xnnpack", U55, "arm:cortex-m55", ON_HTP])
@pytest.mark.main_version
def test_float_outputs_are_joined_after_dequantizing(target):
    edge, expected, actual = lowered(target)
    assert sqnr_db(expected[:, 4:], actual[:, 4:]) > 25
    boxes, scores = edge.report.accuracy.outputs[0].parts
    assert boxes.values == scores.values and "cat at test_joined_outputs.py" in scores.name
    assert Report.from_json(edge.report.to_json()).accuracy == edge.report.accuracy
    assert scores.name in edge.report.to_html()


@pytest.mark.parametrize("target", [U55, U85, ON_HTP])
@pytest.mark.main_version
def test_integer_outputs_get_16_bits(target):
    edge, expected, actual = lowered(target, quantized_io=True)
    assert sqnr_db(expected[:, 4:], actual[:, 4:]) > 22
    assert "int16" in edge.report.io.outputs[0].dtype and not edge.report.on_cpu


@pytest.mark.parametrize("target", ["xnnpack", "arm:cortex-m55"])
@pytest.mark.main_version
def test_without_16_bits_integer_outputs_are_refused(target):
    with pytest.raises(
        PasskitError, match=r"the cat at test_joined_outputs.*of their own"
    ) as caught:
        lowered(target, quantized_io=True)
    assert not isinstance(caught.value, PassError)


def test_a_large_part_does_not_hide_a_small_one():
    with pytest.raises(AccuracyError, match=r"dB in part 1 of the cat at") as caught:
        lowered("xnnpack", lambda: Detector(tail=torch.flatten), disable=["core.separate_outputs"])
    boxes, scores = caught.value.report.accuracy.outputs[0].parts
    assert boxes.sqnr_db > 30 and scores.sqnr_db == caught.value.sqnr_db < 10


def test_movements_after_the_join_go_with_it():
    _, expected, actual = lowered(U55, lambda: Detector(tail=lambda y: y.transpose(1, 2)))
    assert sqnr_db(expected[..., 4:], actual[..., 4:]) > 25


def test_parts_of_like_ranges_stay_in_int8():
    edge, *_ = lowered(U55, lambda: Detector(pixels=2), quantized_io=True)
    assert edge.report.io.outputs[0].dtype == "int8"
