import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.functional import pixel_unshuffle

from et_passkit.engine import MOVEMENTS, Convolution
from et_passkit.testing import Case, assert_pass

IMAGE = (2, 3, 12, 24)


def by_permute(order, rows=2, columns=2):
    def gather(x):
        n, c, h, w = x.shape
        blocks = x.view(n, c, h // rows, rows, w // columns, columns).permute(0, *order, 2, 4)
        return blocks.reshape(n, -1, h // rows, w // columns)

    return gather


def by_slices(x):
    return torch.cat([x[..., i::2, j::2] for i, j in ((1, 1), (0, 0), (1, 0), (0, 1))], 1)


def unshuffle(x):
    return pixel_unshuffle(x, 2)


def then_conv(name, gather, channels=12, dynamic_shapes=None, **settings):
    settings = {"kernel_size": 3, "padding": 1} | settings
    parts = {"conv": lambda: nn.Conv2d(channels, 6, **settings)}
    # The view fails unless the result keeps its strides.
    forward = lambda m, x: m.conv(gather(x)).view(x.shape[0], -1)  # noqa: E731
    return Case(name, forward, IMAGE, parts=parts, dynamic_shapes=dynamic_shapes)


def source_written_later(m, x):
    y = x.sin()
    blocks = unshuffle(y)
    y.mul_(2)
    return m.conv(blocks), y


def check(case, **how):
    name = "core.fold_space_to_depth"
    return assert_pass(name, *case.build(), dynamic_shapes=case.dynamic_shapes, **how)


@pytest.mark.parametrize(
    ("case", "stride"),
    [
        *(
            (then_conv(f"order_{order}", by_permute(order)), (2, 2))
            for order in itertools.permutations((1, 3, 5))
        ),
        (then_conv("slices", by_slices), (2, 2)),
        (then_conv("strided", unshuffle, stride=(1, 2)), (2, 4)),
        (then_conv("same", unshuffle, padding="same"), (2, 2)),
        (then_conv("grouped", unshuffle, groups=3), (2, 2)),
        (then_conv("oblong", by_permute((3, 5, 1), 3, 2), 18), (3, 2)),
        (then_conv("twice", lambda x: by_slices(unshuffle(x)), 48), (4, 4)),
        (then_conv("batch", by_slices, dynamic_shapes=({0: Dim("n", min=1, max=4)},)), (2, 2)),
    ],
    ids=str,
)
def test_only_a_convolution_is_left(case, stride):
    outcome = check(case)
    (conv,) = outcome.find("convolution")
    assert Convolution.at(conv).stride == stride
    assert outcome.find(*MOVEMENTS) == [*conv.users]


def test_a_channels_last_source_keeps_the_strides_of_the_result():
    def gather(x):
        return by_slices(x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)).contiguous()

    assert not check(then_conv("channels_last", gather)).find("cat")


def test_a_shared_weight_stays_for_its_other_reader():
    def forward(m, x):
        return m.conv(unshuffle(x)), m.conv(x.repeat(1, 4, 1, 1))

    outcome = check(Case("shared", forward, parts={"conv": lambda: nn.Conv2d(12, 2, 3)}))
    assert [Convolution.at(n).kernel for n in outcome.find("convolution")] == [(6, 6), (3, 3)]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (then_conv("stride", unshuffle, stride=2), "stride of 4"),
        (then_conv("kernel", unshuffle, kernel_size=5), "kernel of 10"),
        (then_conv("dilated", unshuffle, dilation=2), "dilated"),
        (then_conv("groups", by_slices, groups=3), "mix source channels"),
        (then_conv("half_blocks", unshuffle, groups=6), "split a block"),
        (
            Case("written", source_written_later, parts={"conv": lambda: nn.Conv2d(12, 4, 1)}),
            "in place",
        ),
    ],
    ids=str,
)
def test_refusals(case, reason):
    limits = {"max_stride": 3, "max_kernel": 8}
    assert reason in check(case, fires=False, options=limits, on_runtime=False).remarks


def test_tiles_are_no_near_match():
    assert check(then_conv("tiles", lambda x: x.view(2, 12, 6, 12)), fires=False).remarks == ""


@pytest.mark.parametrize("keep", [False, True])
def test_a_view_of_a_channels_last_row_is_kept_only_for_a_target_that_asks(keep):
    def pairs(x):
        return x.permute(0, 2, 3, 1).reshape(2, 12, 12, 6).permute(0, 3, 1, 2)

    case = Case(
        "pairs", lambda m, x: m.conv(pairs(x)), IMAGE, parts={"conv": lambda: nn.Conv2d(6, 4, 1)}
    )
    outcome = check(case, fires=not keep, options={"keep_row_views": keep})
    assert Convolution.at(*outcome.find("convolution")).stride == ((1, 1) if keep else (1, 2))
