import pytest
from torch.export import Dim
from torch.nn import functional

from et_passkit.testing import Case, assert_pass, fake_quantize

NAME = "qualcomm.recompose_pixel_unshuffle"
STAGES = pytest.mark.parametrize("stage", ["pre_quant", "post_quant"])
TORCH_ORDER = (0, 1, 3, 5, 2, 4)


def blocks(x, rows=2, columns=2, order=TORCH_ORDER):
    n, c, h, w = x.shape
    return x.view(n, c, h // rows, rows, w // columns, columns).permute(order)


def space_to_depth(x, rows=2, columns=2, order=TORCH_ORDER):
    n, c, h, w = x.shape
    return blocks(x, rows, columns, order).reshape(n, c * rows * columns, h // rows, w // columns)


def quantized(m, x, inner_scale=0.1):
    split = fake_quantize(fake_quantize(x).view(2, 3, 4, 2, 4, 2), inner_scale)
    return fake_quantize(fake_quantize(split.permute(TORCH_ORDER)).reshape(2, 12, 4, 4))


def used_twice(m, x):
    moved = blocks(x)
    return moved.reshape(2, 12, 4, 4), moved.amax((2, 3))


def written_between(m, x):
    y = x.sin()
    moved = blocks(y).contiguous()
    y.mul_(2)
    return moved.view(2, 12, 4, 4), y


def check(case, **options):
    return assert_pass(NAME, *case.build(), dynamic_shapes=case.dynamic_shapes, **options)


@STAGES
@pytest.mark.parametrize(
    "case",
    [
        Case("reshape", lambda m, x: space_to_depth(x)),
        Case("contiguous_view", lambda m, x: blocks(x).contiguous().view(2, 12, 4, 4) + 1),
        Case("non_square", lambda m, x: space_to_depth(x, 3, 3), (1, 2, 6, 12)),
        Case("batch", lambda m, x: space_to_depth(x), dynamic_shapes=({0: Dim("n", max=6)},)),
        Case("image_size", lambda m, x: space_to_depth(x), dynamic_shapes=({2: Dim.AUTO(max=16)},)),
        Case("in_place_after", lambda m, x: space_to_depth(x).relu_()),
        Case("after_a_view", lambda m, x: space_to_depth(x.view(2, 3, 8, 8).sin()), (2, 3, 64)),
        Case("quantized", quantized),
    ],
    ids=str,
)
def test_the_chain_becomes_one_operator(case, stage):
    outcome = check(case, stage=stage)
    assert len(outcome.find("pixel_unshuffle")) == 1
    assert not outcome.find("permute")


def test_the_decomposed_builtin_comes_back():
    assert check(Case("builtin", lambda m, x: functional.pixel_unshuffle(x, 2))).find(
        "pixel_unshuffle"
    )


@STAGES
@pytest.mark.filterwarnings("ignore:The graph is already quantized")
@pytest.mark.parametrize(
    "case",
    [
        Case("block_first", lambda m, x: space_to_depth(x, order=(0, 3, 5, 1, 2, 4))),
        Case("swapped_axes", lambda m, x: space_to_depth(x, order=(0, 1, 3, 5, 4, 2))),
        Case("unequal_factors", lambda m, x: space_to_depth(x, 2, 4), (2, 3, 8, 16)),
        Case("used_twice", used_twice),
        Case("pixel_shuffle", lambda m, x: functional.pixel_shuffle(x, 2), (2, 12, 4, 4)),
        Case("head_merge", lambda m, x: x.sin().permute(0, 2, 1, 3).reshape(2, 8, 6, 4)),
        Case("requantized", lambda m, x: quantized(m, x, inner_scale=0.7)),
    ],
    ids=str,
)
def test_look_alikes_are_not_misread(case, stage):
    check(case, stage=stage, fires=False)


def test_an_input_that_changes_meanwhile_is_not_read_late():
    outcome = check(Case("written", written_between), stage="pre_quant", fires=False)
    assert "changed in place" in outcome.remarks
