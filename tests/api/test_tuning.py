"""The search, with a cost model that is a count of operators. Arm's tests use Vela's."""

import pytest

import et_passkit
from et_passkit import PasskitError
from et_passkit.testing import Case, assert_same_meaning

PLUGIN = """
import torch
from et_passkit import CostModel, Estimate, Part
from et_passkit.engine import Program, Rewrite, op_name, operand

PRICES = {"neg": (100, 1), "mul": (10, 5), "abs": (50, 1), "maximum": (500, 1)}
aten = torch.ops.aten

class Counting(CostModel):
    def estimate(self, method):
        prices = [PRICES.get(op_name(n), (0, 0)) for n in Program(method.program).nodes()]
        return Estimate(sum(p[0] for p in prices), "coins", max(p[1] for p in prices))

def swap(anchor, build):
    class Swap(Rewrite):
        anchors = (anchor,)
        def match(self, node, program):
            return node
        def replace(self, node, edit):
            edit.replace(node, build(edit, operand(node)))
    return Swap

def by_product(edit, x):
    return edit.call(aten.mul.Tensor, x, edit.constant(torch.tensor(-1.0)))

def by_maximum(edit, x):
    return edit.call(aten.maximum.default, x, by_product(edit, x))

@hookimpl
def declare_parts(context):
    return [Part("cost_model", "coins", Counting)]

@hookimpl
def pre_quant_passes(context):
    return [
        PassSpec("acme.wins", swap("neg", by_product), default=False, tunable=True),
        PassSpec("acme.loses", swap("abs", by_maximum), tunable=True),
        PassSpec("acme.idle", swap("tan", by_product), tunable=True),
    ]
"""
MODEL = Case("", lambda m, x: x.neg().sin().abs())


@pytest.fixture(autouse=True)
def acme(install):
    install("acme", PLUGIN)


def test_the_best_plan_switches_passes_on_and_off():
    model, inputs = MODEL.build()
    shown = []
    tuning = et_passkit.tune(model, inputs, "acme", progress=lambda *step: shown.append(step[0]))
    assert shown == ["stock", "defaults", "-acme.loses", "+acme.wins", "-acme.loses +acme.wins"]
    assert (tuning.stock.cost.estimate, tuning.best.cost.estimate) == (150, 60)
    assert str(tuning).splitlines()[-1].startswith("*")
    assert_same_meaning(model, et_passkit.lower(model, inputs, tuning.plan), inputs)
    assert [record.name for record in tuning.plan.report.passes if record.changed] == ["acme.wins"]


def test_the_result_is_never_worse_than_stock():
    tuning = et_passkit.tune(*MODEL.build(), "acme", enable=["acme.loses"])
    assert tuning.best is tuning.stock
    assert not tuning.plan.steps


def test_the_sram_limit_holds():
    assert et_passkit.tune(*MODEL.build(), "acme", sram_limit_kib=2).best.cost.estimate == 150
    with pytest.raises(PasskitError, match=r"No plan fits in 0\.5 KiB"):
        et_passkit.tune(*MODEL.build(), "acme", sram_limit_kib=0.5)


def test_a_target_without_an_estimate_cannot_be_tuned():
    with pytest.raises(PasskitError, match="no cost estimate"):
        et_passkit.tune(*MODEL.build(), "core")


ROUGH = PLUGIN.replace("torch.tensor(-1.0)", "torch.tensor(-1.01)").replace(
    "default=False,", "default=False, approximates=0.02,"
)


def test_a_trial_that_loses_accuracy_is_rejected(install):
    install("rough", ROUGH.replace("acme.", "rough."))
    model, inputs = Case("", lambda m, x: x.neg().sin()).build()
    tuning = et_passkit.tune(model, inputs, "rough")
    (lossy,) = (trial for trial in tuning.trials if "rough.wins" in trial.passes)
    assert lossy.cost.estimate < tuning.best.cost.estimate and "rejected" in lossy.error
    assert f"{lossy.cost.sqnr_db:.1f} dB, rejected" in str(tuning)
    assert "rough.wins" in et_passkit.tune(model, inputs, "rough", min_sqnr_db=15).best.passes
    with pytest.raises(et_passkit.AccuracyError, match="No plan reaches 201 dB"):
        et_passkit.tune(model, inputs, "rough", min_sqnr_db=201)
