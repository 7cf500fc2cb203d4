import pytest
import torch
from torch import nn
from torch.nn import functional

import et_passkit
from et_passkit.testing import Case, assert_pass, assert_same_meaning, trained

NAME = "core.fold_batch_norm"
STAGES = pytest.mark.parametrize("stage", ["pre_quant", "post_quant"])
IMAGE = (2, 4, 6, 6)


def case(name, layer, norm=lambda: nn.BatchNorm2d(6), shape=IMAGE, forward=None):
    parts = {"layer": layer, "norm": lambda: trained(norm())}
    return Case(name, forward or (lambda m, x: m.norm(m.layer(x)).relu_()), shape, parts=parts)


def conv():
    return nn.Conv2d(4, 6, 3)


def used_twice(m, x):
    y = m.layer(x)
    return m.norm(y) + y


def input_changes_between(m, x):
    t = x.sin()
    y = m.layer(t)
    t.mul_(2)
    return m.norm(y), t


def training(m, x):
    return functional.batch_norm(m.layer(x), m.norm.running_mean, m.norm.running_var, training=True)


GROUPED_TRANSPOSED = case("grouped_transposed", lambda: nn.ConvTranspose2d(4, 6, 2, 2, groups=2))


@STAGES
@pytest.mark.parametrize(
    "folded",
    [
        case("plain", conv),
        case("no_bias", lambda: nn.Conv2d(4, 6, 3, bias=False, padding="same", groups=2)),
        case("not_affine", conv, lambda: nn.BatchNorm2d(6, affine=False)),
        case("transposed", lambda: nn.ConvTranspose2d(4, 6, 2, 2)),
        GROUPED_TRANSPOSED,
        case("conv1d", lambda: nn.Conv1d(4, 6, 3), lambda: nn.BatchNorm1d(6), (2, 4, 7)),
        case("linear", lambda: nn.Linear(4, 6), lambda: nn.BatchNorm1d(6), (3, 4)),
        case("shared", conv, forward=lambda m, x: m.norm(m.layer(x)) * m.layer(x.cos())),
        case("input_changes_between", conv, forward=input_changes_between),
    ],
    ids=str,
)
def test_the_norm_disappears(folded, stage):
    outcome = assert_pass(NAME, *folded.build(), stage=stage)
    assert not outcome.find("batch_norm")
    assert "norm.running_mean" not in outcome.program.state_dict


@pytest.mark.parametrize(
    ("kept", "reason"),
    [
        (case("", conv, forward=used_twice), "has 2 users"),
        (case("", conv, forward=training), "training mode"),
        (
            case("", lambda: nn.Linear(4, 6), lambda: nn.BatchNorm1d(6), (2, 6, 4)),
            "output channels",
        ),
    ],
)
def test_refusals_give_their_reason(kept, reason):
    outcome = assert_pass(NAME, *kept.build(), stage="pre_quant", fires=False, on_runtime=False)
    assert reason in outcome.remarks


def test_a_captured_module_is_folded_and_left_as_it_was():
    model, inputs = case("", conv).build()
    module = torch.export.export(model, inputs).module()
    folded = et_passkit.plan("xnnpack").pre_quant(module)
    assert "batch_norm" in module.code
    assert "batch_norm" not in folded.code
    assert "norm.running_mean" in module.state_dict()
    torch.testing.assert_close(folded(*inputs), model(*inputs))


def test_xnnpack_lowers_a_grouped_transposed_convolution_with_its_norm():
    model, inputs = GROUPED_TRANSPOSED.build()
    assert_same_meaning(model, et_passkit.lower(model, inputs, "xnnpack"), inputs)
