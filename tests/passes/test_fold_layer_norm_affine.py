import pytest
import torch
from torch import nn

from et_passkit.engine import arguments
from et_passkit.testing import Case, assert_pass

NAME = "core.fold_layer_norm_affine"


def norm():
    layer = nn.LayerNorm(8)
    with torch.no_grad():
        layer.weight.uniform_(0.5, 2)
        layer.bias.normal_()
    return layer


def case(name, forward):
    parts = {
        "norm": norm,
        "linear": lambda: nn.Linear(8, 4),
        "plain": lambda: nn.Linear(8, 4, bias=False),
        "conv": lambda: nn.Conv2d(8, 4, 2, 2),
        "padded": lambda: nn.Conv2d(8, 4, 3, padding=1),
    }
    return Case(name, forward, (2, 8, 8, 8), parts=parts)


@pytest.mark.parametrize(
    "case",
    [
        case("two_layers", lambda m, x: m.linear(y := m.norm(x)) * m.plain(y)),
        case("convolution", lambda m, x: m.conv(m.norm(x).permute(0, 3, 1, 2))),
        case("reshaped", lambda m, x: m.linear(m.norm(x).flatten(1, 2)[:, 1:])),
        case("shared", lambda m, x: m.linear(m.norm(x)) + m.linear(x)),
    ],
    ids=str,
)
def test_the_norm_loses_its_weights(case):
    (node,) = assert_pass(NAME, *case.build()).find("layer_norm")
    assert arguments(node)["weight"] is arguments(node)["bias"] is None


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (case("residual", lambda m, x: m.linear(y := m.norm(x)) + y[..., :4]), "needs its result"),
        (case("other_axis", lambda m, x: m.conv(m.norm(x))), "needs its result"),
        (case("padded", lambda m, x: m.padded(m.norm(x).permute(0, 3, 1, 2))), "pads with zeros"),
    ],
    ids=str,
)
def test_refusals(case, reason):
    assert reason in assert_pass(NAME, *case.build(), fires=False, on_runtime=False).remarks
