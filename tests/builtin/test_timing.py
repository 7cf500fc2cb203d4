"""The cost model that times the runtime. Nothing here depends on how long anything takes."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import et_passkit
from et_passkit.accuracy import timing
from et_passkit.builtin.xnnpack.toolchain.attribution import Event, operator_costs
from et_passkit.engine import Program
from et_passkit.quantization.layers import layer_of
from support import ROOT

pytestmark = pytest.mark.main_version


def build():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 4, 1), nn.Tanh()
    return nn.Sequential(*layers).eval(), (torch.randn(1, 3, 16, 16),)


@pytest.mark.parametrize("only", [[], None], ids=["stock", "ours"])
def test_the_profile_shares_the_time_out_among_all_layers(only):
    edge, cost = et_passkit.measure(*build(), "xnnpack", only=only)
    assert (cost.unit, cost.is_timed) == ("ms", True)
    assert {row.module for row in edge.report.profile} - {""} == {"0", "1", "2", "3"}
    assert sum(row.estimate for row in edge.report.profile) == pytest.approx(cost.estimate, 1e-2)
    assert f"{round(cost.estimate, 3):.3g} ms" in str(cost)


def test_kernels_are_traced_past_those_that_the_backend_added_or_dropped():
    program = Program(et_passkit.lower(*build(), "xnnpack").exported_program())
    kernels = "Transpose", "Convolution", "Subtract", "Fully Connected", "TanH", "Transpose"
    events = [Event(0, "", f"{name} (NC) #1", 2**k) for k, name in enumerate(kernels)]
    costs = operator_costs(program, [*events, Event(0, "DELEGATE_CALL", "", 100)], total=100)
    found = {cost.value: (layer_of(cost.node)[1], cost.is_guessed) for cost in costs}
    assert [found[2**k] for k in range(6)] == [
        *(("0", True), ("0", False), ("1", False)),
        *(("2", False), ("3", False), ("3", True)),
    ]


def test_lower_times_nothing_and_gives_the_same_bytes():
    first, second = (et_passkit.lower(*build(), "xnnpack") for _ in range(2))
    assert first.report.cost.estimate is None
    assert first.to_executorch().buffer == second.to_executorch().buffer


def taking(monkeypatch, *milliseconds):
    """The programs run, but these are their times, in the order in which they are lowered."""
    left, run = list(milliseconds), timing.isolated
    monkeypatch.setattr(timing, "isolated", lambda *given: (left.pop(0), run(*given)[1]))


@pytest.mark.parametrize(("time", "is_default"), [(0.99, True), (0.9, False)])
def test_tune_leaves_the_defaults_only_for_more_than_noise(monkeypatch, time, is_default):
    taking(monkeypatch, 2.0, 1.0, time)
    tuning = et_passkit.tune(*build(), "xnnpack", progress=False)
    assert [trial.label for trial in tuning.trials[1:]] == ["defaults", "-xnnpack.average_planes"]
    assert (tuning.best is tuning.trials[1]) == is_default
    assert tuning.best.cost.cpu_operators == (0 if is_default else 1)


def searched():
    model, inputs = build()
    batches = [(torch.randn_like(inputs[0]),) for _ in range(8)]
    options = {"quantizer": "auto", "calibration": batches, "min_sqnr_db": 10, "progress": False}
    return et_passkit.lower(model, inputs, "xnnpack", **options).report.quantization


@pytest.mark.parametrize(("in_int8", "chosen"), [(0.5, "int8"), (2.0, "float")])
def test_auto_takes_int8_only_if_it_is_faster(monkeypatch, in_int8, chosen):
    taking(monkeypatch, in_int8, 1.0, 3.0)
    account = searched()
    assert [one.label for one in account.candidates if one.is_chosen] == [chosen]
    assert {choice.preset for choice in account.choices} == {chosen}


def test_auto_counts_where_a_timing_is_too_brief(monkeypatch):
    taking(monkeypatch, 0.05)
    assert searched().unit == "weighted operations"


def test_the_runtime_is_loaded_before_the_quantized_kernels():
    """The other way round, XNNPACK misreads the CPU's features and is five times slower."""
    script = "import sys, et_passkit.accuracy.runtime; print(*sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    runtime, kernels = (
        "executorch.extension.pybindings.portable_lib",
        "executorch.kernels.quantized",
    )
    assert names.index(runtime) < names.index(kernels)
    sources = [*ROOT.glob("et_passkit/**/*.py"), *ROOT.glob("plugins/*/et_passkit_*/**/*.py")]
    assert [file.name for file in sources if kernels in file.read_text()] == ["runtime.py"]
