import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from et_passkit.testing import assert_pass

LIMITS = {"when": [""], "max_stride": 3, "max_kernel": 6, "max_taps": 6}


def split(pool, *shape, **expectations):
    torch.manual_seed(0)
    expectations = {"options": LIMITS, "target": "arm", "on_runtime": False} | expectations
    return assert_pass("core.split_pools", pool, (torch.randn(shape),), **expectations)


@st.composite
def pools(draw):
    rank = draw(st.integers(1, 3))
    sizes = [draw(st.integers(1, 24 if rank < 3 else 9)) for _ in range(rank)]
    shape = [*draw(st.sampled_from([[], [1], [2]])), 3, *sizes]
    kind = draw(st.sampled_from(["Avg", "Avg", "Max", "Max", "AdaptiveAvg", "AdaptiveMax"]))
    layer = getattr(nn, f"{kind}Pool{rank}d")
    if kind.startswith("Adaptive"):
        return layer(tuple(draw(st.integers(1, size + 2)) for size in sizes)), shape
    kernel = tuple(draw(st.integers(1, min(size, 8))) for size in sizes)
    stride = tuple(draw(st.just(k) | st.integers(1, 5)) for k in kernel)
    padding = tuple(draw(st.integers(0, k // 2)) for k in kernel)
    more = {"ceil_mode": draw(st.booleans())}
    if kind == "Max":
        more["dilation"] = tuple(draw(st.integers(1, 2)) for _ in kernel)
    else:
        more["count_include_pad"] = draw(st.booleans())
        more |= {"divisor_override": draw(st.sampled_from([None, 3]))} if rank > 1 else {}
    return layer(kernel, stride, padding, **more), shape


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(pools())
def test_any_pool_ends_within_the_limits(drawn):
    pool, shape = drawn
    try:
        assume(pool(torch.zeros(shape)).isfinite().all())
    except RuntimeError:
        assume(False)
    traits = "average adaptive 1d 3d unbatched dilated long_stride long_kernel".split()
    outcome = split(pool, *shape, fires=None, options=LIMITS | {"when": traits})
    assert not outcome.remarks
    assert not outcome.find("avg_pool2d", "adaptive_avg_pool2d", "max_pool1d", "max_pool3d")
    assert all(max(node.args[2]) <= 3 for node in outcome.find("max_pool2d"))


@pytest.mark.parametrize(
    ("target", "pool", "batch", "fires"),
    [
        ("arm:ethos-u55-128", nn.MaxPool2d(6), 1, True),
        ("arm:ethos-u85-256", nn.MaxPool2d(6), 1, False),
        ("arm:ethos-u55-128", nn.AvgPool2d(2), 2, True),
        ("arm:ethos-u55-128", nn.AvgPool2d(2), 1, False),
        ("arm:ethos-u55-128", nn.AdaptiveAvgPool2d(1), 1, False),
        ("qualcomm", nn.AvgPool2d(4), 1, True),
        ("qualcomm", nn.AvgPool2d(3, 3, 1), 1, True),
        ("qualcomm", nn.AvgPool2d(3, 2, 1), 1, False),
        ("qualcomm", nn.AvgPool2d(12), 1, False),
    ],
)
def test_a_pool_that_the_chip_takes_is_left_alone(target, pool, batch, fires):
    split(pool, batch, 3, 12, 12, target=target, options={}, fires=fires)


def test_a_pool_that_changes_nothing_leaves_no_reshapes():
    outcome = split(nn.AvgPool1d(1), 1, 3, 8)
    assert outcome.find("clone") and not outcome.find("unsqueeze")


def test_used_indices_are_a_remark():
    pool = nn.AdaptiveMaxPool2d(3, return_indices=True)
    assert "its indices are used" in split(pool, 1, 2, 7, 7, fires=False).remarks


def test_a_matrix_past_the_limit_is_refused():
    outcome = split(nn.AdaptiveAvgPool1d(999), 1, 1, 2000, fires=False)
    assert "a matrix of 1,998,000 weights" in outcome.remarks
