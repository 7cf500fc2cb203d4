"""A saved plan gives the same bytes with no search, or says why it cannot."""

import numpy as np
import pytest
import torch
from torch import nn

import et_passkit
from et_passkit import PasskitError, PasskitWarning
from et_passkit.api.plan import loaded_of
from et_passkit.lowering import auto
from support import ROOT, U55, U85, seeded


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        x = self.first(x).relu()
        x = (x + 100) - 100
        return self.last(x)


def pte(model, batches, plan, **options):
    edge = et_passkit.lower(model, batches[0], plan, calibration=batches, **options)
    return et_passkit.to_executorch(edge).buffer


@pytest.mark.main_version
@pytest.mark.parametrize(
    ("make", "target", "budget", "kept"),
    [(Shifted, U85, 28, "layers"), (lambda: nn.Linear(64, 256), U55, 25, "weight_levels")],
    ids=["wider", "narrower"],
)
def test_the_choices_of_auto_give_the_same_bytes(make, target, budget, kept, tmp_path, monkeypatch):
    model, batches = seeded(make, (8, 64), 8)
    plan, file = et_passkit.plan(target), tmp_path / "plan.toml"
    first = pte(model, batches, plan, quantizer="auto", min_sqnr_db=budget, quantized_io=True)
    et_passkit.save_plan(plan, file)
    assert kept in file.read_text()
    monkeypatch.delattr(auto, "Search")
    again = et_passkit.load_plan(file)
    assert pte(model, batches, again) == first
    et_passkit.save_plan(again, second := tmp_path / "second.toml")
    assert second.read_text() == file.read_text()

    file.write_text(file.read_text().replace('"first"', '"gone"').replace("weight =", "gone ="))
    with pytest.raises(PasskitError, match=r"does not fit the model: that has no .*gone"):
        pte(model, batches, et_passkit.load_plan(file))


@pytest.fixture
def saved(tmp_path):
    plan = et_passkit.plan("xnnpack", disable=["core.hoist_slices"])
    et_passkit.lower(
        nn.Linear(4, 4), (torch.ones(1, 4),), plan, overrides={nn.Linear: "dynamic-w8"}
    )
    et_passkit.save_plan(plan, file := tmp_path / "plan.toml")
    return file


def edited(file, old, new, **how):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new), **how)
    return file


def test_a_plan_can_be_edited_in_any_editor(saved):
    plan = et_passkit.load_plan(
        edited(saved, "dynamic-w8", "Dynamic-W4", encoding="utf-8-sig", newline="\r\n")
    )
    assert "core.hoist_slices" not in {step.name for step in plan.steps}
    et_passkit.lower(nn.Linear(4, 4), (torch.ones(1, 4),), plan)
    assert [choice.preset for choice in plan.report.quantization.choices] == ["dynamic-w4"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 2", "version = 3", "Upgrade et-passkit"),
        ("core.split_linear", "acme.gone", "does not fit what is installed.*no pass 'acme.gone'"),
        ("quantized_io", "quantised_io", "Did you mean 'quantized_io'"),
        ('"xnnpack"', "xnnpack", "cannot be read"),
        ("weights = 20", 'weights = "x"', r"methods.*weights"),
        ("weights = 20", "weights = 30", "made for weights = 30, and the model has 20"),
        ("[1, 4]", "[2, 4]", "made for inputs"),
    ],
)
def test_a_plan_that_does_not_fit_says_why(saved, old, new, message):
    with pytest.raises(PasskitError, match=message):
        et_passkit.lower(
            nn.Linear(4, 4), (torch.ones(1, 4),), et_passkit.load_plan(edited(saved, old, new))
        )


def test_another_version_of_a_plugin_is_a_warning(saved):
    with pytest.warns(PasskitWarning, match="made with et-passkit 0.0.1"):
        et_passkit.load_plan(edited(saved, et_passkit.__version__, "0.0.1"))


def test_a_config_moves_with_its_plan(tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "board.ini").write_text("[Memory_Mode.Mine]\ninherit=Memory_Mode.Sram_Only\n")
    plan = et_passkit.plan(U55, target_options={"config": first / "board.ini"})
    et_passkit.save_plan(plan, first / "plan.toml")
    moved = et_passkit.load_plan(first.rename(tmp_path / "second") / "plan.toml")
    assert moved.context.options == {
        "config": str(tmp_path / "second/board.ini"),
        "memory_mode": "Mine",
    }


def test_version_1_still_opens_whole():
    plan = et_passkit.load_plan(ROOT / "tests/stored/plan-1.toml")
    assert (plan.target, plan.context.options) == (U85, {"memory_mode": "Shared_Sram"})
    assert [step.name for step in plan.steps] == ["arm.pool_reductions", "arm.pad_in_window"]


def test_a_plan_keeps_its_data_and_a_mean_beside_arrays_is_refused_unless_it_is_the_plans(tmp_path):
    np.save(tmp_path / "rows.npy", np.linspace(-9, 9, 8, dtype=np.float32).reshape(4, 2))
    model, inputs, file = nn.Linear(2, 2), (torch.ones(1, 2),), tmp_path / "plan.toml"
    file.write_text(
        'format = "et-passkit plan"\nversion = 1\ntarget = "xnnpack"\nquantizer = "int8"\n'
        'quantized_io = true\n[data]\ncalibration = ["rows.npy"]\nmean = [0.5]\n'
    )
    (port,) = et_passkit.lower(model, inputs, plan := et_passkit.load_plan(file)).report.io.inputs
    assert port.scale == pytest.approx(18 / 255, rel=0.02)
    (tmp_path / "elsewhere").mkdir()
    et_passkit.save_plan(plan, again := tmp_path / "elsewhere/plan.toml")
    assert '["../rows.npy"]' in again.read_text() and "mean = [0.5]" in again.read_text()
    with pytest.raises(PasskitError, match="for photographs and bytes"):
        et_passkit.lower(model, inputs, plan, reader_options={"mean": 0.5})


def test_version_2_still_opens_whole():
    saved = loaded_of(et_passkit.load_plan(ROOT / "tests/stored/plan-2.toml"))
    assert (saved.simulator, saved.cost_model, saved.data.reader) == ("tosa", "vela", "photographs")
    assert saved.data.reader_options == {"mean": [0.5], "std": [0.25]}
    assert saved.data.paths_for("forward") == [ROOT / "tests/stored/photographs"]


def test_an_option_that_a_later_version_has_dropped_does_not_keep_a_plan_shut(tmp_path):
    (file := tmp_path / "plan.toml").write_text(
        'format = "et-passkit plan"\nversion = 1\ntarget = "arm"\n'
        '[options."arm.lower_1d_pools"]\nshortens_first = true\n'
        '[plugins]\net-passkit-arm = "0.2.0"\n'
    )
    with pytest.warns(PasskitWarning, match="made with et-passkit-arm 0.2.0"):
        assert "arm.lower_1d_pools" in {step.name for step in et_passkit.load_plan(file).steps}
