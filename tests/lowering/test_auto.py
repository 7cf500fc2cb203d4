"""``quantizer="auto"``, on small models with planted outliers."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import et_passkit
from et_passkit import AccuracyError, PasskitError, PasskitWarning, Report
from et_passkit.lowering import auto
from et_passkit.precision.groups import Group, merged
from et_passkit.precision.moves import Mix, Move, best_moves
from et_passkit.precision.planner import Planner
from et_passkit.verification.noise import sqnr_db
from support import HTP, U55, U85, needs_qnn, seeded, snapshot


class Planted(nn.Module):
    """One feature of one row is huge between ``third`` and the norm."""

    def __init__(self, width=128):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(width, width) for _ in range(3))
        self.norm = nn.LayerNorm(width)
        self.register_buffer("outlier", torch.zeros(32, width))
        self.outlier[0, 3] = 30

    def forward(self, x):
        x = self.third(self.second(self.first(x).relu()).relu())
        return self.norm(x + self.outlier)


def search(model, batches, target, budget_db, **options):
    plan = target if isinstance(target, et_passkit.Plan) else et_passkit.plan(target)
    options = {"calibration": batches[:6], "validation": batches[6:9]} | options
    options |= {"cost_model": "operations"} if target == "xnnpack" else {}  # No timing.
    edge = et_passkit.lower(
        model, batches[0], plan, quantizer="auto", min_sqnr_db=budget_db, **options
    )
    return edge, plan.report


def lowered(report):
    return [candidate for candidate in report.quantization.candidates if candidate.is_lowered]


def settings_of(report):
    return {choice.module: choice.setting for choice in report.quantization.choices}


@pytest.mark.main_version
@pytest.mark.parametrize("target", [U85, pytest.param(HTP, marks=needs_qnn)])
def test_only_the_layers_around_an_outlier_are_widened(target):
    model, batches = seeded(Planted, (1, 32, 128))
    edge, report = search(model, batches, target, 25)
    wide, *mixes = lowered(report)
    (chosen,) = (mix for mix in mixes if mix.is_chosen)
    assert wide.label == "a16w8" and len(mixes) <= 2
    assert chosen.cost < 0.85 * wide.cost
    assert (report.cost.delegates, report.cost.cpu_operators) == (1, 0)
    assert chosen.sqnr_db == report.accuracy.sqnr_db >= 25
    assert [settings_of(report)[name] for name in ("first", "norm")] == ["int8", "a16w8"]
    with et_passkit.simulator(edge) as run:
        assert sqnr_db(model(*batches[-1]), run(*batches[-1])) > 23.5


@pytest.mark.main_version
def test_weights_that_wait_for_flash_get_fewer_levels():
    def make():
        stages = nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(784, 256), nn.ReLU()
        return nn.Sequential(*stages, nn.Linear(256, 64))

    model, batches = seeded(make, (1, 8, 16, 16))
    before = snapshot(model)
    _, report = search(model, batches, U55, 22)
    int8, *_ = lowered(report)
    assert int8.label == "int8" and int8.sqnr_db > report.accuracy.sqnr_db >= 22
    assert report.cost.estimate < 0.7 * int8.cost
    first, *_ = report.quantization.choices
    assert first.module == "3" and first.weight_levels <= 31
    assert f"±{first.weight_levels} here alone leaves" in first.reason
    assert snapshot(model) == before


@pytest.fixture(scope="module")
def on_cpu():
    model, batches = seeded(Planted, (1, 32, 128))
    labels = []
    edge, report = search(model, batches, "xnnpack", 25, progress=lambda *a: labels.append(a[0]))
    return model, batches, edge, report, labels


def test_the_search_is_deterministic_and_takes_data_that_can_be_read_once(on_cpu):
    model, batches, edge, report, _ = on_cpu
    data = {"calibration": iter(batches[:6]), "validation": iter(batches[6:9])}
    again, second = search(model, batches, "xnnpack", 25, **data)
    assert second.quantization == report.quantization
    assert again.to_executorch().buffer == edge.to_executorch().buffer


def test_progress_is_told_and_the_report_has_the_passes_of_one_lowering(on_cpu):
    *_, report, labels = on_cpu
    assert {"Calibrating", "Weighing layers", "Trying mixes", "Lowering mix 1"} <= set(labels)
    runs = [(record.stage, record.name) for record in report.passes]
    assert runs and len(runs) == len(set(runs))


def test_the_report_gives_each_choice_its_reason_and_plots_the_candidates(on_cpu):
    report = on_cpu[3]
    worst = report.quantization.choices[0]
    assert worst.preset == "float" and "outlier" in worst.location.code
    assert all(" dB and " in choice.reason for choice in report.quantization.choices)
    assert worst.reason in str(report)
    assert Report.from_json(report.to_json()).quantization == report.quantization
    page = report.to_html()
    assert page.count("<circle") == len(report.quantization.candidates) > len(lowered(report))
    assert page.count('<circle class="chosen"') == 1 and worst.reason in page


def test_an_override_is_kept_out_of_the_search(on_cpu):
    _, report = search(*on_cpu[:2], "xnnpack", 25, overrides={"first": "float"})
    assert [settings_of(r)["first"] for r in (on_cpu[3], report)] == ["int8", "float"]
    assert settings_of(report)["second"] == "int8"


def test_a_mix_that_misses_on_the_simulator_is_corrected(on_cpu, monkeypatch):
    honest = Planner._noise
    monkeypatch.setattr(Planner, "_noise", lambda *arguments: honest(*arguments) / 2)
    _, report = search(*on_cpu[:2], "xnnpack", 39)
    _, missed, corrected = lowered(report)
    assert missed.sqnr_db < 39 <= corrected.sqnr_db and corrected.is_chosen


def test_a_mix_that_cannot_be_lowered_leaves_the_first_result(on_cpu, monkeypatch):
    def failing(unit, request, *rest, run=auto.run_pipeline):
        return 1 / 0 if request.mix.layers else run(unit, request, *rest)

    monkeypatch.setattr(auto, "run_pipeline", failing)
    with pytest.warns(PasskitWarning, match=r"ended early \(ZeroDivisionError") as caught:
        _, report = search(*on_cpu[:2], "xnnpack", 25)
    assert [(c.label, c.is_chosen) for c in lowered(report)] == [("float", True)]
    assert [w.filename for w in caught if w.category is PasskitWarning] == [__file__]


@pytest.mark.main_version
def test_a_budget_out_of_reach_raises_with_the_best_that_was_reached():
    model, batches = seeded(lambda: nn.Linear(32, 32), (16, 32))
    plan = et_passkit.plan(U85)
    with pytest.raises(
        AccuracyError, match=r"below the 90 dB.* best that 'auto' reached"
    ) as caught:
        search(model, batches, plan, 90)
    assert 45 < caught.value.sqnr_db == plan.report.accuracy.sqnr_db < 90


def test_without_validation_data_some_calibration_data_is_held_out():
    model, batches = seeded(lambda: nn.Linear(32, 32), (16, 32))
    _, report = search(model, batches, "xnnpack", 20, calibration=batches, validation=None)
    assert (report.accuracy.batches, [c.label for c in lowered(report)]) == (3, ["int8"])
    with pytest.raises(PasskitError, match="one batch to calibrate on and to judge by"):
        search(model, batches, "xnnpack", 20, calibration=None, validation=None)


def test_a_search_needs_a_budget_and_is_not_tuned():
    model, batches = seeded(lambda: nn.Linear(32, 32), (16, 32))
    with pytest.raises(PasskitError, match="needs a budget"):
        search(model, batches, "xnnpack", None)
    with pytest.raises(PasskitError, match="Tune with a preset"):
        et_passkit.tune(model, batches[0], U55, quantizer="Auto", min_sqnr_db=20)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9)), min_size=6, max_size=6),
    st.integers(0, 5),
)
def test_the_knapsack_finds_what_trying_everything_finds(figures, toll):
    groups = [Group() for _ in range(4)]
    kinds = [*((group, None) for group in groups), (groups[0], 15), (groups[0], 7)]
    moves = [Move(*kind, *figure) for kind, figure in zip(kinds, figures, strict=True)]
    conversions = {pair: toll for a, b in itertools.pairwise(groups) for pair in ((a, b), (b, a))}

    def saving(taken):
        is_possible = sum(m.noise for m in taken) <= 15 and sum(bool(m.levels) for m in taken) < 2
        return (
            sum(m.saving for m in taken) - Mix.of(taken).converting(conversions)
            if is_possible
            else -1
        )

    every = (taken for count in range(7) for taken in itertools.combinations(moves, count))
    assert saving(best_moves(moves, conversions, 15)) == max(map(saving, every))


def test_groups_are_joined_where_there_are_too_many_to_weigh():
    groups = [Group(layers=[(None, name)]) for name in "abcde"]
    assert [[name for _, name in g.layers] for g in merged(groups, 2)] == [[*"abc"], [*"de"]]
