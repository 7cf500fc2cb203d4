"""Whole models through the quantizer, Vela and the TOSA reference model."""

import pytest
import torch
from torch import nn

from benchmarks import tosa
from benchmarks.zoo import ZOO, build
from et_passkit import measure

U55, U65, U85 = "arm:ethos-u55-128", "arm:ethos-u65-256", "arm:ethos-u85-256"


def lowered(model, inputs, target, **options):
    """The cost, and the SQNR on the reference model."""
    with tosa.recording() as graphs:
        edge, cost = measure(model, inputs, target, quantizer="int8", **options)
    with torch.no_grad():
        return cost, tosa.sqnr(model(*inputs), tosa.run(edge, graphs, [inputs]))


@pytest.mark.parametrize("name", ["espcn", "focus", "keyword_spotter"])
def test_int8_is_as_exact_as_stock_on_the_reference_model(name):
    built = build(*ZOO[name])
    (_, stock), (cost, ours) = lowered(*built, U55, only=[]), lowered(*built, U55)
    assert (cost.delegates, cost.cpu_operators) == (1, 0)
    assert ours >= stock - 0.5 > 30


@pytest.mark.main_version
@pytest.mark.parametrize(
    ("name", "target", "cycles"),
    [
        ("espcn", U55, 417_864),
        ("espcn", U85, 245_178),
        ("space_to_depth", U55, 51_023),
        ("focus", U65, 72_015),
        ("space_to_depth", U85, 26_660),
        ("focus", U55, 75_650),
        ("focus", U85, 38_136),
        ("keyword_spotter", U85, 23_210),
        ("squeeze_excite", U85, 77_326),
    ],
)
def test_the_small_models_keep_their_cycles(name, target, cycles):
    _, cost = measure(*build(*ZOO[name]), target, quantizer="int8")
    assert (cost.delegates, cost.cpu_operators) == (1, 0)
    assert cost.estimate == cycles


@pytest.mark.main_version
def test_an_overlapping_patch_embedding_reaches_the_npu():
    built = build(lambda: nn.Conv2d(3, 16, 7, 4, 3), (1, 3, 32, 48))
    assert measure(*built, U55, quantizer="int8", only=[])[1].delegates == 0
    cost, sqnr = lowered(*built, U55)
    assert (cost.delegates, cost.cpu_operators) == (1, 0)
    assert sqnr > 30
