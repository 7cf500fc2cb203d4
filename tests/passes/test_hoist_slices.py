import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

from et_passkit.engine import shape
from et_passkit.testing import Case, assert_pass

PARTS = {
    "linear": lambda: nn.Linear(8, 8),
    "norm": lambda: nn.LayerNorm(8),
    "whole": lambda: nn.LayerNorm((6, 8)),
    "mask": lambda: torch.randn(6, 6),
}


def case(name, forward):
    return Case(name, forward, (2, 6, 8), parts=PARTS)


def residual(m, x):
    y = x.sin()
    return y + m.linear(m.norm(y)).relu()


def heads(x):
    return x.view(2, 6, 2, 4).transpose(1, 2)


def attention(m, x, **how):
    mixed = attend(heads(m.linear(x)), heads(x.sin()), heads(x.cos()), **how)
    return mixed.transpose(1, 2).reshape(2, 6, 8)


def written(m, x):
    y = m.linear(x)
    return y.relu_()[:, 0]


@pytest.mark.parametrize(
    ("case", "rows"),
    [
        (case("first", lambda m, x: residual(m, x)[:, 0]), 1),
        (case("last", lambda m, x: residual(m, x)[:, -1]), 1),
        (case("strided", lambda m, x: residual(m, x)[:, 1::2]), 3),
        (case("attention", lambda m, x: attention(m, x)[:, 2]), 1),
        (case("masked", lambda m, x: attention(m, x, attn_mask=m.mask)[:, 2]), 1),
        (case("by_hand", lambda m, x: ((m.linear(x) @ x.mT).softmax(-1) @ x)[:, :2]), 2),
    ],
    ids=str,
)
def test_only_the_kept_rows_are_computed(case, rows):
    (linear,) = assert_pass("core.hoist_slices", *case.build()).find("linear")
    assert shape(linear) == (2, rows, 8)


@pytest.mark.parametrize(
    "case",
    [
        case("features", lambda m, x: m.linear(x)[..., 0]),
        case("most_rows", lambda m, x: m.linear(x)[:, 1:]),
        case("also_used_whole", lambda m, x: (y := m.linear(x))[:, 0] + y.sum(1)),
        case("norm_mixes_rows", lambda m, x: m.whole(m.linear(x))[:, 0]),
        case("softmax_mixes_rows", lambda m, x: m.linear(x).softmax(1)[:, 0]),
        case("causal", lambda m, x: attention(m, x, is_causal=True)[:, 2]),
        case("query_is_key", lambda m, x: attend(y := m.linear(x), y, y)[:, 0]),
        case("written", written),
    ],
    ids=str,
)
def test_rows_that_matter_stay(case):
    assert_pass("core.hoist_slices", *case.build(), fires=False, on_runtime=False)


@pytest.mark.parametrize("constant", [True, False])
def test_no_slice_of_a_boolean_mask_is_left_to_run(constant):
    def forward(m, x):
        mask = torch.ones(8, 8).tril() > 0 if constant else (x @ x.mT) > -1e9
        attended = nn.functional.scaled_dot_product_attention(x.sin(), x, x.cos(), mask)
        return m.linear(attended)[:, 2]

    case = Case("", forward, (2, 8, 4), parts={"linear": lambda: nn.Linear(4, 4)})
    outcome = assert_pass("core.hoist_slices", *case.build())
    assert all(node.meta["val"].dtype != torch.bool for node in outcome.find("slice"))
    (attention,) = outcome.find("scaled_dot_product_attention")
    assert attention.meta["val"].shape[1] == (1 if constant else 8)
