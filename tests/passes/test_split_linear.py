import pytest
from torch import nn

from et_passkit.engine import shape
from et_passkit.testing import Case, assert_pass


def case(name, forward):
    parts = {"qkv": lambda: nn.Linear(8, 24), "attention": lambda: nn.MultiheadAttention(8, 2)}
    return Case(name, forward, (2, 5, 8), parts=parts)


def heads(m, x):
    return m.qkv(x).view(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)


def combined(q, k, v):
    return q.sin() * k + v


def written(m, x):
    both = heads(m, x)
    return both[0].mul_(2) + both[1]


@pytest.mark.parametrize(
    "case",
    [
        case("unbind", lambda m, x: combined(*heads(m, x).unbind(0))),
        case("select", lambda m, x: combined((t := heads(m, x))[2], t[0], t[1])),
        case(
            "interleaved_by_head",
            lambda m, x: combined(*m.qkv(x).view(2, 5, 2, 12).transpose(1, 2).chunk(3, -1)),
        ),
    ],
    ids=str,
)
def test_each_part_gets_a_layer(case):
    outcome = assert_pass("core.split_linear", *case.build())
    assert [shape(node)[-1] for node in outcome.find("linear")] == [8, 8, 8]
    assert all(len(shape(node)) <= 4 for node in outcome.find("permute"))


def test_torch_attention():
    built = case("torch", lambda m, x: m.attention(x, x, x, need_weights=False)[0]).build()
    assert len(assert_pass("core.split_linear", *built).find("linear")) == 4


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (case("by_sample", lambda m, x: (t := heads(m, x))[:, 0] * t[:, 1]), "whole features"),
        (case("overlap", lambda m, x: (t := heads(m, x))[:2] * t[1:]), "overlap"),
        (case("written", written), "in place"),
    ],
    ids=str,
)
def test_refusals(case, reason):
    outcome = assert_pass("core.split_linear", *case.build(), fires=False, on_runtime=False)
    assert reason in outcome.remarks
