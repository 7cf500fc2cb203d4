import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torchvision.models.shufflenetv2 import InvertedResidual

from et_passkit.testing import Case, assert_pass, trained

PARTS = {
    "conv": lambda: nn.Conv2d(12, 12, 1),
    "head": lambda: nn.Conv2d(12, 4, 3),
    "part": lambda: nn.Conv2d(4, 4, 1),
    "grouped": lambda: nn.Conv2d(12, 4, 1, groups=2),
    "depthwise": lambda: nn.Conv2d(12, 12, 3, padding=1, groups=12),
    "up": lambda: nn.ConvTranspose2d(12, 4, 2, 2),
    "norm": lambda: trained(nn.BatchNorm2d(12)),
    "linear": lambda: nn.Linear(12, 5),
    "gain": lambda: nn.Parameter(torch.randn(12, 1, 1)),
}


def shuffle(x):
    n, c, h, w = x.shape
    return x.view(n, 3, c // 3, h, w).transpose(1, 2).reshape(n, c, h, w)


def case(name, forward, **how):
    return Case(name, forward, (2, 12, 6, 8), parts=PARTS, **how)


def written_before_it_is_read(m, x):
    y = x.sin()
    shuffled = shuffle(y)
    y.mul_(2)
    return m.head(shuffled), y


def check(case, **how):
    name = "core.fold_channel_shuffle"
    return assert_pass(name, *case.build(), dynamic_shapes=case.dynamic_shapes, **how)


@pytest.mark.parametrize(
    "case",
    [
        case("into_the_next", lambda m, x: m.head(shuffle(x))),
        case("into_the_last", lambda m, x: shuffle(m.norm(m.conv(x)).relu_())),
        case("gated_producer", lambda m, x: shuffle((y := m.conv(x)) * y.sigmoid())),
        case("operator", lambda m, x: m.head(functional.channel_shuffle(x, 4))),
        case("depthwise", lambda m, x: m.head(m.norm(m.depthwise(shuffle(x))).relu_())),
        case("elementwise", lambda m, x: m.head((y := shuffle(x)) * m.gain + y.tanh())),
        case("split", lambda m, x: [m.part(part) for part in shuffle(x).split(4, 1)]),
        case("cat", lambda m, x: m.head(torch.cat([shuffle(x)[:, :8], x[:, 8:].sin()], 1))),
        case("twice", lambda m, x: m.head(shuffle(m.depthwise(shuffle(x))))),
        case("transposed", lambda m, x: m.up(shuffle(x))),
        case("classifier", lambda m, x: m.linear(shuffle(x).mean((2, 3)))),
        case("shared_weight", lambda m, x: m.head(shuffle(x)) + m.head(x)),
        case(
            "dynamic",
            lambda m, x: m.head(shuffle(x)),
            dynamic_shapes=({0: Dim("n", min=1, max=4), 2: Dim("h", min=4, max=12)},),
        ),
    ],
    ids=str,
)
def test_nothing_is_shuffled(case):
    assert not check(case).find("transpose", "channel_shuffle")


def test_a_stage_of_shufflenet():
    blocks = [InvertedResidual(8, 24, 2), *(InvertedResidual(24, 24, 1) for _ in range(3))]
    model = nn.Sequential(*blocks, InvertedResidual(24, 48, 2), nn.Conv2d(48, 4, 1)).eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            trained(module)
    outcome = assert_pass("core.fold_channel_shuffle", model, (torch.randn(2, 8, 8, 12),))
    assert not outcome.find("transpose", "view", "split")


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (case("output", lambda m, x: shuffle(x).relu()), "the output needs"),
        (case("grouped", lambda m, x: m.grouped(shuffle(x))), "needs the channels"),
        (case("softmax", lambda m, x: m.head(shuffle(x).cumsum(1))), "needs the channels"),
        (case("residual", lambda m, x: m.head(shuffle(x) + x)), "differ in order"),
        (case("written", written_before_it_is_read), "in place"),
    ],
    ids=str,
)
def test_refusals(case, reason):
    assert reason in check(case, fires=False, on_runtime=False).remarks


def test_a_batch_norm_in_training_keeps_its_order():
    model, inputs = case("training", lambda m, x: m.head(m.norm(shuffle(x)))).build()
    how = {"fires": False, "on_runtime": False}
    assert (
        "training" in assert_pass("core.fold_channel_shuffle", model.train(), inputs, **how).remarks
    )
