import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks import quantized as stretch
from et_passkit.engine.internals import pytree
from et_passkit.passes.attention_masks import BOUND_WHEN_CALIBRATING
from et_passkit.testing import assert_pass
from et_passkit.verification.noise import sqnr_db

LOWEST = torch.finfo(torch.float32).min
PAST = torch.ones(8, 8, dtype=torch.bool).tril()
LEFT_PADDED = PAST & (torch.arange(8) > 1)  # Its first two rows are wholly hidden.
UNPADDED = (torch.arange(8) < 5).view(1, 1, 1, 8)
BIAS = torch.linspace(-2, 2, 64).view(8, 8)


def hidden(keep, depth):
    return torch.zeros(keep.shape).masked_fill(~keep, depth)


class Model(nn.Module):
    def __init__(self, attend, constant):
        super().__init__()
        self.attend = attend
        self.register_buffer("constant", constant)

    def forward(self, q, k, v, *given):
        return self.attend(q, k, v, *given, *[self.constant] * (self.constant is not None))


def by_hand(masked):
    return lambda q, k, v, *masks: masked(q @ k.mT, *masks).softmax(-1) @ v


def fused(**options):
    return lambda *operands: functional.scaled_dot_product_attention(*operands, **options)


def build(attend, constant=None, given=None, key_heads=4):
    torch.manual_seed(0)
    operands = [torch.randn(1, heads, 8, 4) for heads in (4, key_heads, key_heads)]
    return Model(attend, constant), (*operands, *[given] * (given is not None))


def bound(model, inputs, **expectations):
    return assert_pass(
        "core.bound_masks", model, inputs, target="arm", on_runtime=False, **expectations
    )


def quantized(program, example, calibration=None):
    options = {"only": ["core.bound_masks"], "calibration": calibration}
    return stretch.quantized(program, example, "arm:ethos-u85-256", **options).program.module()


def is_marked(outcome):
    return any(BOUND_WHEN_CALIBRATING in node.meta for node in outcome.program.graph.nodes)


def in_windows(scores, mask):
    return (scores.view(2, 2, 8, 8) + mask).view(1, 4, 8, 8)


ABSOLUTE = {
    "causal": build(fused(is_causal=True, scale=0.3)),
    "shared keys": build(fused(is_causal=True, enable_gqa=True), key_heads=2),
    "boolean, with empty rows": build(fused(), LEFT_PADDED),
    "boolean input, with empty rows": build(fused(), given=LEFT_PADDED),
    "infinite, with a bias": build(fused(), hidden(LEFT_PADDED, -math.inf) + BIAS),
    "lowest, with empty rows": build(by_hand(torch.add), hidden(LEFT_PADDED, LOWEST)),
    "between views": build(by_hand(in_windows), hidden(PAST, -math.inf)),
    "where": build(by_hand(lambda s, keep: torch.where(keep, s, LOWEST)), PAST),
    "filled in place": build(by_hand(lambda s, keep: s.masked_fill_(~keep, -math.inf)), PAST),
    "filled by an input": build(
        by_hand(lambda s, k: s.masked_fill(k == 0, LOWEST)), None, LEFT_PADDED
    ),
    "two fills": build(
        by_hand(lambda s, a, b: s.masked_fill(~a, -math.inf).masked_fill(~b, -math.inf)),
        PAST,
        UNPADDED,
    ),
    "baddbmm": build(
        lambda q, k, v, mask: torch.baddbmm(mask, q[0], k[0].mT).softmax(-1) @ v[0],
        hidden(PAST, -math.inf),
    ),
}
OPEN = {
    "-100": build(by_hand(torch.add), hidden(PAST, -100.0)),
    "filled with -1e4": build(by_hand(lambda s, keep: s.masked_fill(~keep, -1e4)), PAST),
    "filled by an input, with empty rows": build(
        by_hand(lambda s, k: s.masked_fill(~k, -1e9)), None, LEFT_PADDED
    ),
    "infinite input": build(fused(), given=hidden(UNPADDED, -math.inf)),
    "from ones and zeros": build(
        by_hand(lambda s, k: s + (1 - k) * LOWEST), None, UNPADDED.float()
    ),
    "from integers": build(by_hand(lambda s, k: s + (k - 1).float() * 1e9), None, UNPADDED.long()),
    "constant and input": build(
        by_hand(lambda s, a, b: s + a + b), hidden(PAST, -1e9), hidden(UNPADDED, -1e9)
    ),
}


@pytest.mark.parametrize("name", ABSOLUTE)
def test_an_absolute_mask_is_bounded_in_the_graph(name):
    outcome = bound(*ABSOLUTE[name])
    assert outcome.find("amin") and not is_marked(outcome)
    assert outcome.record.approximates == 1e-3


def test_no_score_is_high_enough_to_show_through():
    model, (q, k, v) = ABSOLUTE["causal"]
    bounded = bound(model, (q, k, v)).program.module()
    other = v.clone()
    other[..., -1, :] = 1e6
    assert torch.equal(bounded(1e3 * q, k, v)[..., :-1, :], bounded(1e3 * q, k, other)[..., :-1, :])


@pytest.mark.main_version
@pytest.mark.parametrize("name", OPEN)
def test_any_other_mask_is_bounded_by_calibration(name):
    model, inputs = OPEN[name]
    outcome = bound(model, inputs)
    assert is_marked(outcome) and not outcome.find("amin")
    kept = [tensor.clone() for tensor in pytree.tree_leaves((inputs, model.state_dict()))]
    assert sqnr_db(model(*inputs), quantized(outcome.program, inputs)(*inputs)) > 22
    assert all(map(torch.equal, kept, pytree.tree_leaves((inputs, model.state_dict()))))


@pytest.mark.main_version
@pytest.mark.parametrize("name", ["from ones and zeros", "from integers"])
def test_a_mask_that_the_calibration_never_uses_still_hides(name):
    model, padded = OPEN[name]
    program, full = bound(model, padded).program, (*padded[:3], torch.ones_like(padded[3]))
    assert sqnr_db(model(*padded), quantized(program, full)(*padded)) > 22


def test_scores_that_the_caller_owns_are_still_masked_in_place():
    model, inputs = build(
        lambda q, k, v, keep: q.masked_fill_(~keep, -math.inf).softmax(-1), PAST[:, :4]
    )
    assert "kept elsewhere" in bound(model, inputs, fires=False).remarks


def test_a_bias_alone_is_no_mask():
    bound(*build(by_hand(torch.add), BIAS), fires=False)


def test_scores_that_are_also_returned_stay_masked():
    def attend(q, k, v, mask):
        scores = q @ k.mT + mask
        return scores.softmax(-1) @ v, scores

    bound(*build(attend, hidden(PAST, -1e9)), fires=False)
