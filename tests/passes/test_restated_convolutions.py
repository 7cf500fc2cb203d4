import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from et_passkit.engine import Convolution
from et_passkit.testing import assert_pass
from support import U55, U85


def run(name, layer, *shape, target=U55, **expectations):
    inputs = (torch.randn(shape),)
    return assert_pass(
        f"core.{name}", layer, inputs, target=target, on_runtime=False, **expectations
    )


def convolutions(outcome):
    return list(map(Convolution.at, outcome.find("convolution")))


@st.composite
def layers(draw, kind, ranks):
    rank = draw(ranks)

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    torch.manual_seed(0)
    stride, groups = each(1, 4 if rank < 3 else 2), draw(st.sampled_from([1, 2, 4]))
    more = {"dilation": each(1, 2), "groups": groups, "bias": draw(st.booleans())}
    if "Transpose" in kind:
        more["output_padding"] = tuple(draw(st.integers(0, step - 1)) for step in stride)
    layer = getattr(nn, f"{kind}{rank}d")(4, 4, each(1, 4), stride, each(0, 2), **more)
    shape = draw(st.integers(1, 2)), 4, *each(1, 6)
    try:
        assume(layer(torch.zeros(shape)).numel())
    except RuntimeError:
        assume(False)
    return layer, *shape


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(layers("ConvTranspose", st.integers(1, 3)))
def test_any_transposed_convolution_becomes_ordinary_ones(drawn):
    outcome = run("split_transposed_conv", *drawn, options={"when": [""]})
    assert not any(conv.transposed for conv in convolutions(outcome))


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(layers("Conv", st.just(3)))
def test_any_3d_convolution_becomes_2d(drawn):
    outcome = run("flatten_conv3d", *drawn, options={"when": [""]})
    assert {len(conv.kernel) for conv in convolutions(outcome)} == {2}


@pytest.mark.parametrize(
    ("target", "stride", "size", "fires"),
    [(U55, 2, 4, False), (U55, 3, 4, True), (U55, (1, 2), 4, True), (U85, 3, 4, False)],
)
def test_a_transposed_convolution_that_the_chip_takes_stays(target, stride, size, fires):
    layer = nn.ConvTranspose2d(2, 2, 3, stride)
    run("split_transposed_conv", layer, 1, 2, size, size, target=target, fires=fires)


@pytest.mark.parametrize(
    ("layer", "shape", "pads"),
    [
        (nn.Conv2d(2, 2, (4, 3), padding="same"), (1, 2, 7, 7), 1),
        (nn.Conv3d(2, 2, 2, padding="same", dilation=(1, 2, 3)), (1, 2, 5, 5, 5), 1),
        (nn.Conv1d(2, 2, 3, padding="same"), (1, 2, 9), 0),
        (nn.Conv1d(2, 2, 3, padding="valid"), (1, 2, 9), 0),
        (nn.Conv1d(2, 2, 9, stride=4, padding=4), (1, 2, 30), 1),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_padding_is_made_explicit(layer, shape, pads):
    assert len(run("explicit_padding", layer, *shape).find("pad")) == pads


def test_same_padding_that_the_chip_takes_stays():
    run("explicit_padding", nn.Conv2d(2, 2, 3, padding="same"), 1, 2, 7, 7, fires=False)
