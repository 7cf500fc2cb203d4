"""`examples/extensions`, installed as a user would install it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import et_passkit
from et_passkit.cli import app
from support import ROOT, install_into, seeded

CORRECT = "extensions.correct_bias"
OURS = {
    "preset": "w5",
    "simulator": "from-file",
    "cost_model": "download",
    "reader": "csv",
    "metric": "max-error",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    install_into(site := tmp_path_factory.mktemp("site"), ROOT / "examples/extensions")
    return site


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


def model_and_batches():
    def make():
        return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))

    model, batches = seeded(make, (8, 64), 24)
    return model, [(x + 3,) for (x,) in batches]  # With a mean, rounding errors add up.


def build():
    model, batches = model_and_batches()
    return model, batches[0]


def measured(**options):
    model, batches = model_and_batches()
    data = {"calibration": batches[:16], "validation": batches[16:]}
    return et_passkit.measure(model, batches[0], "xnnpack", **data | options)


def write_table(file, **options):
    rows = torch.cat([x for (x,) in model_and_batches()[1][:16]])
    np.savetxt(file, rows.numpy(), delimiter=",", **options)
    return file


@pytest.mark.parametrize(("target", "expected"), [("xnnpack", OURS), ("arm", {})])
def test_its_parts_are_listed_for_xnnpack_alone(installed, target, expected):
    listed = json.loads(CliRunner().invoke(app, ["parts", target, "--json"]).stdout)
    ours = [part for part in listed if part["distribution"] == "et-passkit-extensions"]
    assert {part["kind"]: part["name"] for part in ours} == expected


def test_installing_it_changes_no_result(site, monkeypatch):
    before, _ = measured(quantizer="int8")
    monkeypatch.syspath_prepend(site)
    after, _ = measured(quantizer="int8")
    assert after.to_executorch().buffer == before.to_executorch().buffer
    assert after.report.accuracy == before.report.accuracy
    assert replace(after.report.cost, estimate=0) == replace(before.report.cost, estimate=0)
    assert after.report.cost.unit == "ms"


def test_five_bits_make_a_smaller_download(installed):
    _, eight = measured(quantizer="int8", cost_model="download")
    _, five = measured(quantizer="w5", cost_model="download")
    assert (five.unit, five.delegates, five.cpu_operators) == ("bytes to download", 1, 0)
    assert five.estimate < 0.8 * eight.estimate
    assert 20 < five.sqnr_db < eight.sqnr_db


def test_the_preset_mixes_with_the_target_s_own(installed):
    edge, cost = measured(quantizer="int8", overrides={"2": "w5"})
    assert [(c.module, c.preset) for c in edge.report.quantization.choices] == [("2", "w5")]
    assert (
        measured(quantizer="w5")[1].sqnr_db < cost.sqnr_db < measured(quantizer="int8")[1].sqnr_db
    )


def test_the_simulator_runs_what_ships_and_the_metric_sees_its_outputs(installed):
    model, batches = model_and_batches()
    edge, _ = measured(quantizer="int8", simulator="from-file", metrics=["max-error"])
    usual = et_passkit.simulator(measured(quantizer="int8")[0])
    worst = max((usual(*batch) - model(*batch)).abs().max().item() for batch in batches[16:])
    assert edge.report.accuracy.ran_on == "the ExecuTorch runtime, from a file"
    assert edge.report.accuracy.metrics == {"max-error": pytest.approx(worst)}


def test_a_table_calibrates_as_its_rows_do(installed, tmp_path):
    from_rows, _ = measured(quantizer="int8")
    from_table, _ = measured(quantizer="int8", calibration=write_table(tmp_path / "Données.CSV"))
    assert from_table.to_executorch().buffer == from_rows.to_executorch().buffer


def test_correcting_biases_gains_on_inputs_that_it_never_saw(installed):
    plain = {"quantizer": "w5", "disable": ["core.round_weights"]}
    edge, corrected = measured(enable=[CORRECT], **plain)
    (record,) = (record for record in edge.report.passes if record.name == CORRECT)
    assert (record.rewrites, record.verdict.status) == (2, "verified")
    assert "4 held-out batches" in record.verdict.detail
    assert corrected.sqnr_db > measured(**plain)[1].sqnr_db + 2


def test_the_command_chooses_all_by_name_and_a_saved_plan_keeps_them(installed, tmp_path):
    table = write_table(tmp_path / "samples.csv", header="a header")
    plan, report, first, again = (tmp_path / n for n in ("p.toml", "r.json", "1.pte", "2.pte"))

    def lower(words, *paths):
        model = f"{ROOT}/tests/examples/test_extensions.py:build"
        done = CliRunner().invoke(app, ["lower", model, *words.split(), *map(str, paths)])
        assert done.exit_code == 0, (done.output, done.exception)

    lower(
        f"-t xnnpack --quantizer w5 --enable {CORRECT} --reader csv --reader-option header_rows=1 "
        "--simulator from-file --cost-model download --metric max-error",
        *("--calibration", table, "--save-plan", plan, "--report", report, "-o", first),
    )
    found = et_passkit.Report.from_json(report.read_text())
    assert found.cost.unit == "bytes to download" and found.accuracy.metrics["max-error"] > 0
    assert found.accuracy.ran_on.endswith("from a file")
    lower("--plan", plan, "-o", again)
    assert again.read_bytes() == first.read_bytes()
