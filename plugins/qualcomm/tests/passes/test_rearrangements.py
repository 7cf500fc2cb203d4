"""Space-to-depth, depth-to-space, channel shuffle, and whatever else has too high a rank."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from et_passkit.engine import shape
from et_passkit.testing import Case, assert_pass, fake_quantize

TO_DEPTH = "qualcomm.recompose_space_to_depth"
TO_SPACE = "qualcomm.recompose_depth_to_space"
SHUFFLE = "qualcomm.recompose_channel_shuffle"
RANK = "qualcomm.lower_permute_rank"
ORDERS = list(map("".join, itertools.permutations("cij")))
COARSE = (2, 12, 4, 6)
BATCH = ({0: Dim("n", max=6)},)


def to_depth(x, order="ijc", rows=2, columns=2):
    n, c, h, w = x.shape
    split = x.view(n, c, h // rows, rows, w // columns, columns)
    moved = split.permute([*map("ncyixj".index, f"n{order}yx")])
    return moved.reshape(n, c * rows * columns, h // rows, w // columns)


def to_space(x, order="ijc"):
    n, depth, h, w = x.shape
    split = x.view(n, *(depth // 4 if axis == "c" else 2 for axis in order), h, w)
    return split.permute([*map(f"n{order}yx".index, "ncyixj")]).reshape(n, depth // 4, 2 * h, 2 * w)


def slices(x):
    return torch.cat([x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)


def shuffle(x, groups=3):
    n, c, h, w = x.shape
    return x.view(n, groups, c // groups, h, w).transpose(1, 2).contiguous().view(n, c, h, w)


def conv(inputs, outputs, **settings):
    return {"conv": lambda: nn.Conv2d(inputs, outputs, 3, padding=1, **settings)}


def check(name, case, stage="pre_quant", **options):
    model, inputs = case.build()
    return assert_pass(
        name, model, inputs, stage=stage, dynamic_shapes=case.dynamic_shapes, **options
    )


def reorderings(outcome):
    return outcome.find("permute", "cat", "channel_shuffle", "index_select")


@pytest.mark.parametrize("order", ORDERS)
def test_every_channel_order_is_recomposed(order):
    case = Case(order, lambda m, x: to_depth(x, order))
    outcome = check(TO_DEPTH, case, on_runtime=order == "jic")
    assert outcome.find("pixel_unshuffle") and not outcome.find("permute")
    assert bool(outcome.find("channel_shuffle")) == (order in ("ijc", "jci"))

    case = Case(order, lambda m, x: to_space(x, order), COARSE)
    outcome = check(TO_SPACE, case, on_runtime=order == "ijc")
    assert outcome.find("pixel_shuffle") and not outcome.find("permute")


@pytest.mark.parametrize(
    ("name", "case"),
    [
        (TO_DEPTH, Case("block_first", lambda m, x: m.conv(to_depth(x)), parts=conv(12, 4))),
        (TO_DEPTH, Case("slices", lambda m, x: m.conv(slices(x)), parts=conv(12, 4, bias=False))),
        (
            TO_DEPTH,
            Case(
                "dynamic",
                lambda m, x: m.conv(to_depth(x, "jic")),
                parts=conv(12, 4),
                dynamic_shapes=({0: Dim.AUTO(max=6), 2: Dim.AUTO(max=16)},),
            ),
        ),
        (TO_SPACE, Case("before", lambda m, x: to_space(m.conv(x)), parts=conv(3, 12))),
        (
            TO_SPACE,
            Case(
                "shared_weight",
                lambda m, x: (to_space(m.conv(x), "jic").relu_(), m.conv(-x)),
                parts=conv(3, 12, bias=False),
                dynamic_shapes=BATCH,
            ),
        ),
    ],
    ids=str,
)
def test_a_neighbouring_convolution_takes_over_the_order(name, case):
    assert not reorderings(check(name, case))


def also_returned(m, x):
    y = m.conv(x)
    return to_space(y), y


@pytest.mark.parametrize(
    ("name", "case"),
    [
        (TO_DEPTH, Case("grouped", lambda m, x: m.conv(to_depth(x)), parts=conv(12, 4, groups=2))),
        (TO_SPACE, Case("also_returned", also_returned, parts=conv(3, 12))),
    ],
    ids=str,
)
def test_a_convolution_that_cannot_take_the_order_gets_a_shuffle(name, case):
    assert check(name, case, on_runtime=False).find("channel_shuffle")


def test_a_later_view_still_finds_the_strides_it_needs():
    def forward(m, x):
        nhwc = x.permute(0, 2, 3, 1).reshape(2, 4, 2, 4, 2, 3).transpose(2, 3).reshape(2, 4, 4, 12)
        return nhwc.permute(0, 3, 1, 2).relu().permute(0, 2, 3, 1).view(2, -1)

    assert check(TO_DEPTH, Case("channels_last", forward)).find("pixel_unshuffle")


def test_the_decomposed_pixel_shuffle_comes_back_on_edge():
    case = Case("builtin", lambda m, x: functional.pixel_shuffle(x, 2), COARSE)
    assert check(TO_SPACE, case, "post_quant").find("pixel_shuffle")


def in_branch(order):
    return lambda m, x: torch.cond(
        x.amax() > 0, lambda t: to_depth(t, order) + 1, lambda t: t.reshape(2, 12, 4, 4) * 2, (x,)
    )


def written_between(m, x):
    y = x.sin()
    moved = y.view(2, 3, 4, 2, 4, 2).permute(0, 3, 5, 1, 2, 4).contiguous()
    y.mul_(2)
    return moved.view(2, 12, 4, 4), y


@pytest.mark.parametrize(
    ("name", "case", "reason"),
    [
        (TO_DEPTH, Case("oblong", lambda m, x: to_depth(x, "ijc", 2, 4)), "2 by 4"),
        (TO_DEPTH, Case("written", written_between), "changed in place"),
        (TO_DEPTH, Case("branch", in_branch("jic")), "a branch cannot own"),
        (TO_SPACE, Case("reshape", lambda m, x: x.reshape(2, 3, 8, 12), COARSE), None),
        (SHUFFLE, Case("rows", lambda m, x: shuffle(x.mT.sin(), 1), COARSE), None),
        (SHUFFLE, Case("flip", lambda m, x: x.flip(1).view(COARSE), COARSE), None),
        (RANK, Case("written", written_between), "changed in place"),
        (RANK, Case("rank_5", lambda m, x: shuffle(x), COARSE), None),
    ],
    ids=str,
)
def test_near_misses_are_left_alone(name, case, reason):
    remarks = check(name, case, fires=False, on_runtime=False).remarks
    assert reason in remarks if reason else not remarks


@pytest.mark.parametrize(
    "case",
    [
        Case("shufflenet", lambda m, x: shuffle(x).relu_(), COARSE),
        Case("dynamic", lambda m, x: shuffle(x, 2), COARSE, dynamic_shapes=BATCH),
        Case("slices", lambda m, x: torch.cat([x[:, 0::2], x[:, 1::2]], 1), COARSE),
    ],
    ids=str,
)
def test_a_channel_shuffle_becomes_one_operator(case):
    outcome = check(SHUFFLE, case)
    assert len(outcome.find("channel_shuffle")) == 1 and not outcome.find("transpose", "cat")


def highest_rank(outcome):
    return max((len(shape(node)) for node in outcome.find("permute", "transpose")), default=0)


@pytest.mark.parametrize("seed", range(8))
def test_any_permutation_fits_in_rank_5(seed):
    dice = random.Random(seed)
    sizes = [dice.choice((1, 2, 2, 3, 3)) for _ in range(dice.choice((6, 7, 8)))]
    order = dice.sample(range(len(sizes)), len(sizes))
    count = torch.Size(sizes).numel()
    case = Case("", lambda m, x: x.view(sizes).permute(order).reshape(1, -1), (count,))
    assert highest_rank(check(RANK, case, on_runtime=False)) <= 5


def quantized(m, x, inner_scale=0.1):
    split = fake_quantize(fake_quantize(x).view(2, 3, 4, 2, 4, 2), inner_scale)
    return fake_quantize(fake_quantize(split.permute(5, 3, 0, 2, 1, 4)).reshape(2, 12, 4, 4))


def used_twice(m, x):
    moved = x.view(2, 3, 4, 2, 4, 2).permute(0, 3, 5, 1, 2, 4)
    return moved.reshape(2, 12, 4, 4), moved.reshape(4, -1)


def result_written(m, x):
    y = x.sin()
    return y.view(2, 1, 3, 1, 8, 8).transpose(1, 3).clone().view(2, 3, 64).mul_(2), y


@pytest.mark.filterwarnings("ignore:The graph is already quantized")
@pytest.mark.parametrize("stage", ["pre_quant", "post_quant"])
@pytest.mark.parametrize(
    "case",
    [
        Case("oblong", lambda m, x: to_depth(x, "jic", 2, 4), dynamic_shapes=BATCH),
        Case("quantized", quantized),
        Case("used_twice", used_twice),
        Case("result_written", result_written),
        Case("branch", in_branch("jic")),
    ],
    ids=str,
)
def test_what_cannot_be_recomposed_loses_its_high_rank(case, stage):
    assert highest_rank(check(RANK, case, stage)) <= 5


def test_a_requantization_on_the_way_is_kept():
    case = Case("requantized", lambda m, x: quantized(m, x, 0.7))
    assert "requantizes" in check(RANK, case, "post_quant", fires=False).remarks
