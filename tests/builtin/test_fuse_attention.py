"""Each spelling of a cache gets the runtime's two kernels, and stays right at any position."""

import copy

import pytest
import torch
from executorch.exir import to_edge
from executorch.runtime import Runtime
from torch import nn
from torch.export import Dim
from torch.nn import functional

import et_passkit
from et_passkit.accuracy.execution import plain_method
from et_passkit.engine import Program, arguments

SLOTS, HEADS, GROUPS, DEPTH = 12, 2, 3, 4


def by_index(cache, rows, positions):
    cache[:, :, positions] = rows
    return cache


def by_copy(cache, rows, positions):
    return cache.index_copy_(2, positions, rows)


def slots_first(cache, rows, positions):
    return cache.index_copy_(1, positions, rows.transpose(1, 2)).transpose(1, 2)


def by_slice(cache, rows, positions):
    torch._check((start := positions[0].item()) >= 0)
    torch._check(start + rows.shape[2] <= SLOTS)
    cache.narrow(2, start, rows.shape[2]).copy_(rows)
    return cache


def causal(positions):
    return torch.arange(SLOTS) <= positions[:, None]


def added(positions):
    return torch.where(causal(positions), 0.0, torch.finfo(torch.float32).min)


def window(positions):
    return causal(positions) & ~causal(positions - 4)


def whole(q, k, v, mask):
    k, v = (x.repeat_interleave(GROUPS, 1) for x in (k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask)


def grouped(q, k, v, mask):
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)


def written_out(q, k, v, mask, cap=lambda scores: scores):
    k, v = (x[:, :, None].expand(-1, -1, GROUPS, -1, -1).flatten(1, 2) for x in (k, v))
    scores = cap(q @ k.mT / 2)
    scores = scores.masked_fill(~mask, -1e9) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ v


class Cached(nn.Module):
    def __init__(self, write=by_copy, mask=causal, attend=whole, counts=True, slot=lambda p: p):
        super().__init__()
        self.write, self.mask, self.attend, self.counts, self.slot = (
            write,
            mask,
            attend,
            counts,
            slot,
        )
        sizes = (1, SLOTS, HEADS, DEPTH) if write is slots_first else (1, HEADS, SLOTS, DEPTH)
        self.keys, self.values = nn.Buffer(torch.zeros(sizes)), nn.Buffer(torch.zeros(sizes))

    def forward(self, x, positions):
        if self.counts:
            positions = positions[0] + torch.arange(x.shape[2])
        q, k, v = x.split([HEADS * GROUPS, HEADS, HEADS], 1)
        pairs = (self.keys, k), (self.values, v)
        keys, values = (self.write(*pair, self.slot(positions)) for pair in pairs)
        return self.attend(q, keys, values, self.mask(positions)).contiguous()


def call(*positions):
    return torch.randn(1, HEADS * (GROUPS + 2), len(positions), DEPTH), torch.tensor(positions)


def fused(model, is_dynamic=True):
    torch.manual_seed(0)
    tokens, plan = (
        Dim("tokens", min=1, max=SLOTS),
        et_passkit.plan("xnnpack", only=["xnnpack.fuse_attention"]),
    )
    example, shapes = (call(2, 3, 4), ({2: tokens}, {0: tokens})) if is_dynamic else (call(2), None)
    program = plan.pre_quant(
        torch.export.export(copy.deepcopy(model), example, dynamic_shapes=shapes)
    )
    return program, plan.report.passes[0]


def assert_same_on_runtime(model, program, runs):
    config = plain_method(to_edge(program).exported_program())
    loaded = Runtime.get().load_program(config.serialise().buffer)
    for inputs in (call(*positions) for positions in runs):
        torch.testing.assert_close(loaded.load_method("forward").execute(inputs)[0], model(*inputs))


IN_ORDER = [(0, 1, 2), (3,), (4, 5), (0,), range(SLOTS), (SLOTS - 1,)]
SCATTERED = [*IN_ORDER, (7, 2, 5), (-1, 3), (-2,)]
STEPS = [(0,), (1,), (2,), (SLOTS - 1,), (5,)]


@pytest.mark.parametrize(
    ("model", "needs_mask", "runs"),
    [
        (Cached(), False, IN_ORDER),
        (Cached(slots_first, added, grouped), False, IN_ORDER),
        (Cached(mask=added, attend=written_out), False, IN_ORDER),
        (Cached(by_index, counts=False), True, SCATTERED),
        (Cached(by_index, attend=written_out, counts=False), True, SCATTERED),
        (Cached(slots_first, window), True, IN_ORDER),
        (Cached(by_slice), False, STEPS),
        (Cached(slot=lambda p: p % SLOTS), True, [*IN_ORDER, (SLOTS, SLOTS + 1), (30,)]),
        (Cached(by_index, counts=False), False, [*STEPS, (-3,), (SLOTS - 1,)]),
        (Cached(slots_first), False, STEPS),
    ],
    ids="copy slots-first written-out index filled window slice ring one-by-index one".split(),
)
def test_a_spelling_is_fused_and_right_on_the_runtime(model, needs_mask, runs):
    program, record = fused(model, is_dynamic=len(runs[0]) > 1)
    (kernel,) = Program(program).find({"llama.custom_sdpa"})
    assert record.verdict.status == "verified"
    assert (arguments(kernel)["attn_mask"] is not None) == needs_mask
    assert not Program(program).find({"index_put", "index_copy", "softmax", "repeat_interleave"})
    assert_same_on_runtime(model, program, runs)


def tiled(q, k, v, mask):
    return functional.scaled_dot_product_attention(q, *(x.repeat(1, 3, 1, 1) for x in (k, v)), mask)


def twice(cache, rows, positions):
    return by_copy(cache.mul_(0.5), rows, positions)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Cached(attend=tiled), "each repeated for its group"),
        (Cached(twice), "not written once"),
        (Cached(mask=lambda p: added(p) + torch.arange(6).view(6, 1, 1)), "differs among heads"),
        (Cached(attend=lambda *x: written_out(*x, torch.tanh)), "more than a scale and a mask"),
    ],
    ids=["tiled", "decaying", "biased", "capped"],
)
def test_a_near_miss_is_left_with_its_reason(model, reason):
    _, record = fused(model)
    assert not record.changed and reason in record.remarks[0].text
