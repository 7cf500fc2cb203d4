"""Under default settings, a result is right or there is an error, and the process is left alone."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from executorch.exir import to_edge
from torch import nn

import et_passkit
from et_passkit import AccuracyError, PasskitError, PasskitWarning
from et_passkit.accuracy import runtime
from et_passkit.lowering.lowered import history_of
from et_passkit.testing import Case, on_runtime
from et_passkit.testing.corpus import cond
from support import U55, lower_on_example, seeded


def mlp():
    model, batches = seeded(lambda: nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)), (4, 16))
    return model, batches[0]


def test_a_dynamic_preset_needs_no_data_and_learns_nothing_from_a_dummy():
    model, inputs = mlp()
    real, dummy = (
        et_passkit.lower(model, example, "xnnpack", quantizer="dynamic-w4").to_executorch().buffer
        for example in (inputs, (torch.ones(4, 16),))
    )
    assert real == dummy


@pytest.mark.parametrize("target", ["xnnpack", U55])
def test_the_order_of_batches_does_not_decide_the_accuracy(target):
    """The vendors' histograms are binned again as their range grows, which moves a scale a bit."""
    model, batches = seeded(lambda: nn.Conv2d(3, 8, 3), (1, 3, 16, 16))
    data = [(x * 1.3**k,) for k, (x,) in enumerate(batches[:8])]
    options = {"quantizer": "int8", "validation": [(4 * x,) for (x,) in batches[8:]]}
    rising, falling = (
        et_passkit.measure(model, data[0], target, calibration=ordered, **options)[1].sqnr_db
        for ordered in (data, data[::-1])
    )
    assert rising > 30 and rising == pytest.approx(falling, abs=0.5)


@pytest.mark.parametrize("target", ["xnnpack", U55])
def test_a_program_that_does_not_load_is_refused(target):
    case = Case("", lambda m, x: m.a(x).sort()[0], (4, 8), parts={"a": lambda: nn.Linear(8, 8)})
    with pytest.raises(AccuracyError, match=r"does not load.*validation=False"):
        lower_on_example(*case.build(), target, quantizer="int8", min_sqnr_db=10)
    with pytest.warns(PasskitWarning, match="does not load"):
        assert et_passkit.measure(*case.build(), target, quantizer="int8")[1].sqnr_db == -200


def test_a_backend_that_disagrees_is_refused_above_ten_decibels():
    parts = {"a": lambda: nn.Conv2d(3, 8, 1, bias=False)}
    case = Case(
        "", lambda m, x: m.a(x).softmax(-1), lambda: torch.randn(1, 3, 8, 8) / 4, parts=parts
    )
    with pytest.raises(
        AccuracyError, match=r"backend disagrees.*lost in the backend, at "
    ) as caught:
        et_passkit.lower(*case.build(), "xnnpack", disable=["xnnpack.guard_softmax"])
    assert caught.value.sqnr_db > 10


@pytest.mark.parametrize(
    "make",
    [
        nn.Dropout,
        lambda: nn.BatchNorm1d(4),
        lambda: nn.InstanceNorm1d(4, track_running_stats=True),
        lambda: nn.TransformerEncoderLayer(8, 2, 8),
        lambda: nn.GRU(8, 8, 2, dropout=0.5),
        nn.RReLU,
    ],
)
def test_train_mode_does_not_ship(make):
    model, inputs = make(), (torch.randn(2, 4, 8),)
    for given in (model, torch.export.export(model, inputs)):
        with pytest.raises(PasskitError, match=r"train mode.*model\.eval\(\)"):
            et_passkit.lower(given, inputs, "xnnpack")


def test_train_mode_that_changes_nothing_is_no_error():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0), nn.InstanceNorm1d(4))
    assert et_passkit.lower(model, (torch.randn(2, 4, 8),), "xnnpack").report.accuracy.sqnr_db > 90


@pytest.mark.parametrize("quantizer", [None, "dynamic-w8"])
def test_a_model_with_a_branch_lowers(quantizer):
    def forward(m, x):
        return cond(x.amax() > 1, lambda y: y.relu(), lambda y: y.sin(), (m.a(x),))

    case = Case("", forward, (4, 8), parts={"a": lambda: nn.Linear(8, 8)})
    accuracy = et_passkit.lower(*case.build(), "xnnpack", quantizer=quantizer).report.accuracy
    assert accuracy.is_simulated and accuracy.sqnr_db > 30


def chosen(x):
    return cond(x.amax() > 1, lambda y: y * 3, lambda y: y.sin(), (x + 1,))


def chosen_twice(m, x):
    return cond(x.amax() > 1, lambda y: chosen(y).flatten().sin(), lambda y: y.flatten() * 2, (x,))


@pytest.mark.parametrize("target", ["core", "xnnpack"])
@pytest.mark.parametrize("forward", [lambda m, x: chosen(x).flatten().sin(), chosen_twice])
def test_the_result_of_a_branch_may_be_reshaped(forward, target):
    """ExecuTorch alone reads other memory there."""
    model, inputs = Case("", forward, (4, 8)).build()
    edge = et_passkit.lower(model, inputs, target, validation=False)
    (actual,) = runtime.load(edge.to_executorch().buffer, "forward")(inputs)
    torch.testing.assert_close(actual, model(*inputs))


@pytest.mark.parametrize(
    "forward",
    [lambda m, x: chosen(x).clone().flatten().sin(), lambda m, x: chosen(x)[:, ::2].sin()],
    ids=["a copy stays", "a new view gets one"],
)
def test_no_pass_leaves_executorch_a_view_of_the_result_of_a_branch(forward):
    model, inputs = Case("", forward, (4, 8)).build()
    edge = et_passkit.plan("xnnpack").transform(to_edge(torch.export.export(model, inputs)))
    (actual,) = runtime.load(edge.to_executorch().buffer, "forward")(inputs)
    torch.testing.assert_close(actual, model(*inputs))


def test_training_on_does_not_change_the_result():
    model, inputs = mlp()
    expected, edge = model(*inputs).detach(), et_passkit.lower(model, inputs, "xnnpack")
    model(*inputs).square().sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    torch.testing.assert_close(on_runtime(edge)(*inputs)[0], expected)


def test_the_generator_is_not_drawn_from_and_no_weight_is_kept():
    model, inputs = mlp()
    state, edge = torch.get_rng_state(), et_passkit.lower(model, inputs, "xnnpack")
    edge.to_executorch()
    assert torch.equal(torch.get_rng_state(), state)
    ours = history_of(edge).unit.methods["forward"].model.state_dict.values()
    weights = list(map(weakref.ref, (*ours, *model.parameters())))
    del model, edge, ours
    gc.collect()
    assert [weight() for weight in weights] == [None] * 8


def test_two_threads_get_what_one_does():
    start = threading.Barrier(2)

    def pte(built, wait=start.wait):
        wait()
        return lower_on_example(*built, U55, quantizer="int8").to_executorch().buffer

    with ThreadPoolExecutor(2) as threads:
        assert set(threads.map(pte, [mlp(), mlp()])) == {pte(mlp(), tuple)}
