"""What `lower` measures, and whom it blames."""

import html
import json

import pytest
import torch
from torch import nn

import et_passkit
from et_passkit import AccuracyError, PasskitError, PasskitWarning, Report, lower, measure
from et_passkit.accuracy import analysis
from et_passkit.testing import Case, plan_of
from et_passkit.verification.noise import Noise, sqnr_db
from support import lower_on_example


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, x):
        x = self.second(self.first(x).relu())
        x = (x + 300 * x.sign()).sin()
        return self.third(x)


def batches(count, *sizes):
    generator = torch.Generator().manual_seed(count)
    return [(torch.randn(sizes, generator=generator),) for _ in range(count)]


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).eval()


DATA = {"quantizer": "int8", "calibration": batches(8, 4, 16), "validation": batches(5, 4, 16)}
EXAMPLE = batches(1, 4, 16)[0]


@pytest.fixture(scope="module")
def ruined():
    torch.manual_seed(0)
    plan = et_passkit.plan("xnnpack")
    with pytest.raises(AccuracyError) as raised:
        lower(Wide().eval(), EXAMPLE, plan, min_sqnr_db=20, **DATA)
    return plan.report, raised.value


def test_the_figures_are_those_of_the_simulator():
    model, plan, shown = classifier(), et_passkit.plan("xnnpack"), []
    edge, cost = measure(
        *(model, EXAMPLE, plan),
        **DATA | {"validation": iter(DATA["validation"])},
        metrics={"mse": nn.functional.mse_loss},
        progress=lambda label, done, total: shown.append(label),
    )
    run = et_passkit.simulator(edge)
    expected, actual = (
        torch.cat([f(*x) for x in DATA["validation"]]).detach() for f in (model, run)
    )
    found, error = plan.report.accuracy, (expected - actual).square()
    assert cost.sqnr_db == pytest.approx(10 * torch.log10(expected.square().sum() / error.sum()))
    assert found.cosine == pytest.approx(
        torch.cosine_similarity(expected.flatten(), actual.flatten(), 0)
    )
    assert found.top1_agreement == pytest.approx(
        (expected.argmax(1) == actual.argmax(1)).float().mean()
    )
    assert found.metrics == {"mse": pytest.approx(error.mean())}
    assert (found.batches, found.is_validated, found.lost_in) == (5, True, "quantization")
    assert {layer.module for layer in found.layers} == {"0", "1", "2"}
    assert "Ranking layers" in shown and f"{cost.sqnr_db:.1f} dB" in str(cost)


def test_a_slow_simulator_is_shared_among_cores_with_the_same_result(monkeypatch):
    figures = [measure(classifier(), EXAMPLE, "xnnpack", **DATA)[1].sqnr_db]
    monkeypatch.setattr(analysis, "_SLOW_SECONDS", 0)
    monkeypatch.setattr("os.cpu_count", lambda: 3)
    assert figures == [measure(classifier(), EXAMPLE, "xnnpack", **DATA)[1].sqnr_db]


def test_the_worst_float_output_counts_and_indices_do_not():
    class Heads(nn.Module):
        def forward(self, x):
            return {"large": x + x, "small": (x + 40) + (x - 40), "index": (x + 90).argmax(1)}

    plan = et_passkit.plan("xnnpack")
    lower(Heads(), EXAMPLE, plan, **DATA)
    found = plan.report.accuracy
    large, small, index = found.outputs
    assert (small.name, index.kind) == ("output['small']", "integers")
    assert plan.report.cost.sqnr_db == small.sqnr_db < large.sqnr_db - 10
    assert index.sqnr_db < small.sqnr_db and 0 < index.agreement < 1


def test_the_line_that_does_the_harm_comes_first(ruined):
    found = ruined[0].accuracy
    worst, *others = found.layers
    assert found.lost_in == "quantization"
    assert (worst.location.file, worst.module) == (__file__, "")
    assert "300" in worst.location.code and worst.range[1] > 299
    assert worst.harm_db < min(layer.harm_db for layer in others) - 5
    last = next(layer for layer in others if layer.module == "third")
    assert last.own_db > 30 and last.accumulated_db < 10


def test_a_step_is_charged_with_the_flips_of_ordinary_noise():
    """Arm's scale happens to suit the sine. What is left is the sign of values near zero."""
    torch.manual_seed(0)
    lower(Wide().eval(), EXAMPLE, plan := et_passkit.plan("arm:ethos-u85-256"), **DATA)
    worst, second, *_ = plan.report.accuracy.layers
    assert "300" in worst.location.code and worst.harm_db < second.harm_db - 10


def test_harm_is_what_reaches_the_output():
    class Outlier(nn.Module):
        def __init__(self):
            super().__init__()
            self.noisy, self.outlier, self.last = (
                nn.Linear(16, 8),
                nn.Linear(16, 9),
                nn.Linear(8, 8),
            )
            self.outlier.bias.data[8], self.noisy.bias.data[0] = 100, 1000

        def forward(self, x):
            unheard = self.noisy(x)[:, 1:].sum(1, keepdim=True) * 1e-4
            return self.last(self.outlier(x)[:, :8].contiguous()).sign() + unheard

    torch.manual_seed(0)
    lower(Outlier(), EXAMPLE, plan := et_passkit.plan("xnnpack"), min_sqnr_db=-9, **DATA)
    assert plan.report.accuracy.layers[0].module == "outlier"


def test_the_error_gives_the_figure_the_place_and_a_way_out(ruined):
    report, error = ruined
    assert isinstance(error, PasskitError) and error.sqnr_db == report.cost.sqnr_db < 10
    for part in (f"{error.sqnr_db:.1f} dB", "20 dB", "test_accuracy.py:", "300 * x", "16 bits"):
        assert part in str(error)


def test_the_report_keeps_and_draws_it(ruined):
    report = ruined[0]
    again = Report.from_json(json.dumps(json.loads(report.to_json()), allow_nan=False))
    assert again == report and again.cost.sqnr_db == report.cost.sqnr_db
    page = again.to_html()
    assert page.count('class="harm') == len(report.accuracy.layers)
    assert html.escape(report.accuracy.layers[0].location.code) in page


def test_unasked_a_ruined_result_is_refused_and_a_good_one_is_not():
    torch.manual_seed(0)
    model = Wide().eval()
    with pytest.raises(AccuracyError, match=r"dB, which is mostly noise.*300 \* x") as caught:
        lower_on_example(model, EXAMPLE, "xnnpack", quantizer="int8")
    assert caught.value.report.accuracy.sqnr_db == caught.value.sqnr_db < 10
    for own_judgement in ({"min_sqnr_db": -20}, {"validation": False}):
        accepted = lower_on_example(model, EXAMPLE, "xnnpack", quantizer="int8", **own_judgement)
        assert accepted.to_executorch().buffer == caught.value.result.to_executorch().buffer
    with pytest.warns(PasskitWarning, match="mostly noise") as warned:
        assert et_passkit.measure(model, EXAMPLE, "xnnpack", quantizer="int8")[1].sqnr_db < 10
    assert [w.filename for w in warned if w.category is PasskitWarning] == [__file__]
    plan = et_passkit.plan("xnnpack")
    # The example is only a shape here, far outside what the model is calibrated for.
    calibration = iter(DATA["calibration"])
    lower(classifier(), (EXAMPLE[0] * 99,), plan, quantizer="int8", calibration=calibration)
    assert plan.report.accuracy.sqnr_db > 30
    assert "4 batches that it was also calibrated on, not validated" in str(plan.report)


def test_unasked_a_large_model_runs_once_and_only_where_that_is_quick(monkeypatch):
    monkeypatch.setattr(analysis, "_CHEAP_OPERATIONS", 0)

    def accuracy(target, **options):
        data = {"quantizer": "int8", "calibration": DATA["calibration"]}
        return lower(classifier(), EXAMPLE, target, **data, **options).report.accuracy

    assert ((found := accuracy("xnnpack")).is_simulated, found.batches) == (True, 1)
    assert "too large" in accuracy("arm:ethos-u55-128").ran_on
    assert accuracy("arm:ethos-u55-128", min_sqnr_db=20).is_simulated


def test_unasked_a_slow_simulator_stops_early_only_while_all_is_sound(monkeypatch):
    monkeypatch.setattr(analysis, "_BRIEF_OPERATIONS", 0)
    usual = batches(4, 4, 16)

    def checked(calibration, target="arm:ethos-u55-128"):
        plan = et_passkit.plan(target)
        measure(classifier(), EXAMPLE, plan, quantizer="int8", calibration=calibration)
        return plan.report.accuracy.batches

    assert (checked(usual), checked(usual, "xnnpack")) == (1, 4)
    # Together these are sound, since the loud ones count most. The first alone is not.
    assert checked([usual[0], *((x * 100,) for (x,) in usual[1:])]) == 4
    monkeypatch.setattr(analysis, "_SOUND_DB", 100)
    assert checked(usual) == 4


def test_a_joined_output_keeps_its_parts_when_the_simulator_stops_early(monkeypatch):
    class Joined(nn.Linear):
        def forward(self, x):
            return torch.cat([super().forward(x), x], 1)

    monkeypatch.setattr(analysis, "_BRIEF_OPERATIONS", 0)
    data = {"quantizer": "int8", "calibration": batches(4, 4, 16)}
    accuracy = lower(Joined(16, 4), EXAMPLE, "arm:ethos-u55-128", **data).report.accuracy
    assert accuracy.batches == 1
    assert [part.values for part in accuracy.outputs[0].parts] == [4 * 4, 4 * 16]


def test_no_verdict_stands_over_a_result_that_was_not_measured():
    model, plan = (
        nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4)).eval(),
        et_passkit.plan("xnnpack"),
    )
    lower(model, EXAMPLE, plan)
    assert "not measured" not in str(plan.report) + plan.report.to_html()
    lower(model, EXAMPLE, plan, validation=False)
    assert plan.report.verdict == "verified" and plan.report.accuracy is None
    assert "not measured" in str(plan.report) and "not measured" in plan.report.to_html()


def test_a_random_model_is_not_measured():
    plan, model = (
        et_passkit.plan("xnnpack"),
        Case("", lambda m, x: x + torch.rand(x.shape)).build()[0],
    )
    lower(model, EXAMPLE, plan)
    assert "random numbers" in str(plan.report)
    with pytest.raises(PasskitError, match=r"cannot be measured.*random numbers"):
        lower(model, EXAMPLE, plan, min_sqnr_db=20)


@pytest.mark.parametrize("stage", ["pre_quant", "post_quant"])
def test_an_unverified_wrong_pass_is_blamed(stage):
    def drop_relu(module):
        for node in list(module.graph.nodes):
            if "relu" in str(node.target):
                node.replace_all_uses_with(node.args[0])
                module.graph.erase_node(node)

    plan = plan_of(et_passkit.PassSpec("acme.wrong", lambda: drop_relu), stage=stage, verify=False)
    with pytest.raises(AccuracyError, match="in the plan's passes"):
        lower(classifier(), EXAMPLE, plan, validation=DATA["validation"], min_sqnr_db=20)
    assert plan.report.accuracy.lost_in == "passes"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": []}, "validation is empty"),
        ({"validation": EXAMPLE[0]}, "validation is one tensor"),
        ({"validation": "data.npy"}, "validation data data.npy cannot be used: it is no file"),
        ({"validation": [EXAMPLE, (torch.ones(3),)]}, "Validation batch 2 does not fit"),
        ({"validation": [(EXAMPLE[0] / 0,)]}, "Validation batch 1 holds NaN"),
        ({"min_sqnr_db": "20"}, "number of decibels"),
        ({"min_sqnr_db": float("nan")}, "number of decibels"),
        ({"min_sqnr_db": 20, "validation": False}, "measures nothing"),
        ({"metrics": {"mse": 3}}, "functions by name"),
        ({"metrics": ["cosin"]}, "no metric 'cosin'. Did you mean 'cosine'"),
        ({"metrics": {"all": lambda expected, actual: actual}}, "metric all failed"),
    ],
)
def test_wrong_requests_name_their_cause(options, message):
    with pytest.raises(PasskitError, match=message):
        lower(classifier(), EXAMPLE, "core", **options)


def test_noise_has_a_figure_for_everything():
    x = torch.tensor([3.0, 4.0, -torch.inf])
    assert sqnr_db(x, torch.tensor([3.0, 3.5, -128])) == pytest.approx(20)
    assert sqnr_db(x, x) == 200 == sqnr_db(x[:0], x[:0])
    assert sqnr_db(x, x * torch.nan) == sqnr_db(x, x[:2]) == sqnr_db(x[:2] * 0, x[:2]) == -200
    assert Noise().add(x[:2], -x[:2]).cosine == pytest.approx(-1)
