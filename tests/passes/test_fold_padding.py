import pytest
from torch import nn
from torch.export import Dim
from torch.nn.functional import pad

from et_passkit.testing import Case, assert_pass


def padded(name, amounts, conv=lambda: nn.Conv2d(3, 4, 3), x=(2, 3, 8, 10), **how):
    return Case(name, lambda m, x: m.conv(pad(x, amounts, **how)), x, parts={"conv": conv})


def source_written_later(m, x):
    y = x.sin()
    wide = pad(y, (1, 1, 1, 1))
    y.mul_(2)
    return m.conv(wide), y


def check(case, **how):
    built = case.build()
    return assert_pass("core.fold_padding", *built, dynamic_shapes=case.dynamic_shapes, **how)


@pytest.mark.parametrize(
    "case",
    [
        padded("both_axes", (1, 1, 2, 2)),
        padded("width_only", (1, 1)),
        padded("adds_to_its_own", (1, 1, 1, 1), lambda: nn.Conv2d(3, 3, 3, 1, 1, 2, groups=3)),
        padded("same", (1, 1, 1, 1), lambda: nn.Conv2d(3, 4, 3, padding="same")),
        padded("far_side_unread", (1, 0, 1, 0), lambda: nn.Conv2d(3, 4, 3, 2)),
        padded("one_dimension", (2, 2), lambda: nn.Conv1d(3, 4, 5), (2, 3, 9)),
        Case(
            "dynamic",
            lambda m, x: m.conv(pad(x, (1, 1, 1, 1))),
            parts={"conv": lambda: nn.Conv2d(3, 4, 3)},
            dynamic_shapes=({2: Dim("height", min=4, max=16)},),
        ),
    ],
    ids=str,
)
def test_the_pad_goes(case):
    assert not check(case).find("pad")


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (padded("ones", (1, 1), value=1.0), "not zeros"),
        (padded("reflect", (1, 1, 1, 1), mode="reflect"), "not zeros"),
        (padded("crop", (-1, -1)), "crops"),
        (padded("channels", (0, 0, 0, 0, 1, 1), x=(2, 1, 8, 8)), "adds channels"),
        (padded("causal", (2, 0)), "differs between"),
        (padded("far_side", (0, 1, 0, 1), lambda: nn.Conv2d(3, 4, 3, 2)), "differs between"),
        (padded("stride", (2, 2), lambda: nn.Conv2d(3, 4, 5, 4)), "stride above 3"),
        (
            Case("written", source_written_later, parts={"conv": lambda: nn.Conv2d(3, 4, 3)}),
            "in place",
        ),
    ],
    ids=str,
)
def test_refusals(case, reason):
    assert reason in check(case, fires=False, options={"max_stride": 3}, on_runtime=False).remarks


@pytest.mark.parametrize("amounts", [(0, 1, 0, 1), (1, 2, 1, 1)])
def test_a_depthwise_kernel_grows_to_even_out_the_sides(amounts):
    case = padded("tensorflow", amounts, lambda: nn.Conv2d(3, 3, 3, 2, groups=3))
    assert not check(case, options={"grow_depthwise": True}).find("pad")
