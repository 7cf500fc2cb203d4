"""The smaller legalising passes, each on every layer that it knows."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from et_passkit import VerificationError
from et_passkit.passes import unroll_recurrent
from et_passkit.testing import Case, assert_pass, trained

EVERY_LAYER = {"when": [""]}


def run(name, forward, shape=(2, 3, 5, 6), *, layer=None, options=EVERY_LAYER, **expectations):
    case = Case("", forward, shape, parts={"layer": layer} if layer else {})
    expectations |= {"options": options, "target": "qualcomm", "on_runtime": False}
    return assert_pass(f"core.{name}", *case.build(), **expectations)


def call(m, x):
    return m.layer(x)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("sides", [(2, 0, 1, 3), (-1, 2, 0, 0), (1, 1, 2, 0, 0, 1)], ids=str)
def test_padding_becomes_slices(mode, sides):
    assert not run("slice_padding", lambda m, x: functional.pad(x, sides, mode)).find("pad")


def test_constant_padding_stays():
    run("slice_padding", lambda m, x: functional.pad(x, (1, 1), value=2.0), fires=False)


@pytest.mark.parametrize(
    ("forward", "layer"),
    [
        (call, lambda: trained(nn.InstanceNorm2d(3, affine=True))),
        (call, lambda: trained(nn.InstanceNorm2d(3, track_running_stats=True))),
        (lambda m, x: m.layer(x[0]), lambda: nn.InstanceNorm1d(5)),
        (call, lambda: trained(nn.RMSNorm([5, 6]))),
        (lambda m, x: functional.rms_norm(x, [6], eps=0.1), None),
        (lambda m, x: functional.normalize(x), None),
        (lambda m, x: functional.normalize(x, dim=(2, 3), eps=0.5), None),
        (lambda m, x: x / x.norm(dim=-1, keepdim=True), None),
        (lambda m, x: functional.cosine_similarity(x, x.flip(0), -1), None),
    ],
)
def test_a_norm_is_expanded(forward, layer):
    assert run("expand_norms", forward, layer=layer).find("rsqrt")


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: functional.normalize(x, p=1),
        lambda m, x: x / (x + 1).norm(dim=-1, keepdim=True),
        lambda m, x: x / torch.linalg.norm(x, 2, (2, 3), keepdim=True),
        lambda m, x: (x / (norm := x.norm(dim=-1, keepdim=True)), norm),
    ],
)
def test_another_norm_is_not(forward):
    run("expand_norms", forward, fires=False)


@pytest.mark.parametrize(
    ("forward", "fires"),
    [
        (lambda m, x: x.abs().log2(), True),
        (lambda m, x: x.abs().log10(), True),
        (lambda m, x: functional.logsigmoid(x), True),
        (lambda m, x: functional.softplus(x), True),
        (lambda m, x: functional.softplus(x, threshold=2), False),
        (lambda m, x: functional.softplus(x, beta=2), False),
        (lambda m, x: functional.mish(x), True),
        (lambda m, x: x.clamp_min(0.5) + x.clamp_max(x.flip(0)), True),
        (lambda m, x: x.clip(max=1), True),
        (lambda m, x: x.clamp(max=1).transpose(0, 1), False),
        (lambda m, x: x.narrow(2, 1, 2) + x.narrow(2, -2, 2) + x.narrow(2, -3, 2), True),
        (lambda m, x: x.mT + x.swapaxes(2, 3) + x.swapdims(-1, -2), True),
        (lambda m, x: x.max(x.flip(0)) + x.min(x.flip(1)), True),
        (lambda m, x: x.max() + x.min(1).values, False),
        (lambda m, x: x.addcmul(x, x.flip(0), value=0.5), True),
        (lambda m, x: x[:1].expand_as(x) + x.flatten().reshape_as(x), True),
        (lambda m, x: functional.threshold(x, 0.5, 0.5), True),
        (lambda m, x: functional.threshold(x, 0.5, 0.0), True),
        (lambda m, x: x.square() + x.trunc(), True),
        (lambda m, x: x.round(decimals=2) + x.round(decimals=-1), True),
        (lambda m, x: x.round(), False),
        (lambda m, x: torch.stack([x, 2 * x], -1), True),
        (lambda m, x: ~(x > 0), True),
        (lambda m, x: ~x.int(), False),
    ],
)
def test_an_operator_is_respelled_where_that_is_the_same(forward, fires):
    run("respell_operators", forward, fires=fires)


def test_an_addmm_with_a_weight_becomes_a_linear_layer():
    def gpt2_style(m, x):
        return torch.addmm(m.layer.bias, x, m.layer.weight)

    outcome = run("respell_operators", gpt2_style, (3, 4), layer=lambda: nn.Linear(4, 4))
    assert outcome.find("linear")


@pytest.mark.parametrize("has_topk", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3, 6, 9])
def test_a_median_is_selected(has_topk, count):
    def medians(m, x):
        return x.median(1).values, x.median(1, keepdim=True).values, x[0, :, 0].median()

    outcome = run("select_median", medians, (2, count, 3), options={"has_topk": has_topk})
    assert not outcome.find("median")


def test_a_long_median_needs_topk():
    outcome = run(
        "select_median", lambda m, x: x.median(), options={"has_topk": False}, fires=False
    )
    assert "sorting 180 values" in outcome.remarks


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(4, 5, 2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(4, 5, proj_size=3, bias=False),
        lambda: nn.GRU(4, 5, 2, dropout=0.5),
        lambda: nn.RNN(4, 5, nonlinearity="relu", bidirectional=True),
        lambda: nn.RNN(4, 5, batch_first=True),
    ],
)
@pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:LSTM with projections")
def test_a_recurrent_layer_is_unrolled(layer):
    outcome = run("unroll_recurrent", call, (2, 3, 4), layer=layer, options={})
    assert not outcome.find("lstm", "gru", "rnn_tanh", "rnn_relu")


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_rounding_behind_saturated_gates_is_no_fault_but_a_small_error_is(layer, monkeypatch):
    def unroll():
        return run("unroll_recurrent", call, (10, 32, 64), layer=lambda: layer(64, 32), options={})

    assert unroll().find("linear")
    cell = unroll_recurrent._CELLS[name := layer.__name__.lower()]
    wrong = lambda *operands: [part + 1e-4 for part in cell(*operands)]  # noqa: E731
    monkeypatch.setitem(unroll_recurrent._CELLS, name, wrong)
    with pytest.raises((AssertionError, VerificationError), match="differs"):
        unroll()


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_so_is_one_cell(cell):
    assert run("unroll_recurrent", call, (2, 4), layer=lambda: cell(4, 5), options={}).find(
        "linear"
    )


def test_planes_become_weights():
    def with_planes(m, x):
        rows, columns = torch.meshgrid(torch.linspace(-1, 1, 5), torch.arange(6.0), indexing="ij")
        ramps = torch.stack([rows, columns / 5]).expand(2, -1, -1, -1)
        return torch.cat([x, ramps, torch.ones_like(x[:, :1])], 1)

    outcome = run("store_constants", with_planes)
    assert not outcome.find("linspace", "arange", "ones_like", "meshgrid")


def test_assignments_to_a_constant_are_carried_out_in_order():
    def assigned(m, x):
        steps, bias = x.new_zeros(5, 6), m.layer.bias.clone()
        early = x + steps
        steps[1:3, 2:] = 4
        bias[:2].zero_()
        return early * steps + bias

    outcome = run("store_constants", assigned, layer=lambda: nn.Linear(2, 6))
    assert not outcome.find("fill", "zero", "new_zeros", "clone")


def filled_later(m, x):
    canvas = torch.zeros(2, 3, 5, 6)
    canvas[:, 1] = x[:, 0]
    return canvas * 2


@pytest.mark.parametrize(
    "forward",
    [filled_later, lambda m, x: (x + 1, torch.ones(3)), lambda m, x: x[:, torch.arange(2)]],
)
def test_what_is_written_returned_or_an_index_is_not_stored(forward):
    run("store_constants", forward, fires=False)
