"""Passes that see data are listed, ordered, disabled and judged like any other."""

import pytest
import torch
from torch import nn

import et_passkit
from et_passkit import PassError, VerificationError
from et_passkit.calibration import runner
from support import U55, U85, seeded

PLUGIN = """
from et_passkit.calibration import CalibratedPass, Ranges, Statistic

SEEN = {}

class Calls(Statistic):
    count = 0

    def add(self, node, operands, result):
        self.count += 1

class Look(CalibratedPass):
    def match(self, program, calibration):
        return {program.user_inputs()[0]: (Ranges(), Calls())}

    def run(self, draft, seen, calibration):
        (SEEN[type(self).__name__],) = seen.values()

class LookAtAll(Look):
    def learns_from(self, batch):
        return True

class Shift(Look):
    def run(self, draft, seen, calibration):
        weight = calibration.weights(draft.program)[0]
        weight.set_bias(weight.bias + 1)
        draft.rewrites += 1

class DropRelu(Look):
    def run(self, draft, seen, calibration):
        (relu,) = draft.program.find({"relu"})
        relu.replace_all_uses_with(relu.args[0])
        draft.program.graph.erase_node(relu)
        draft.rewrites += 1

class Broken(Statistic):
    def add(self, node, operands, result):
        raise KeyError("my statistic")

class Crash(Look):
    def match(self, program, calibration):
        return {program.user_inputs()[0]: Broken()}

@hookimpl
def pre_quant_passes(context):
    graphs = {Look: "float", LookAtAll: "float", Crash: "float", DropRelu: "float"}
    return [
        PassSpec(
            f"acme.{kind.__name__}", kind, calibrated=graph, targets=["xnnpack"], default=False
        )
        for kind, graph in (graphs | {Shift: "quantized"}).items()
    ]
"""


def mlp():
    return seeded(lambda: nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)), (8, 32), 8)


def lowered(target="xnnpack", quantizer="int8", **options):
    model, batches = mlp()
    options = {"calibration": iter(batches), "validation": False} | options
    edge = et_passkit.lower(model, batches[0], target, quantizer=quantizer, **options)
    return edge, {record.name: record for record in edge.report.passes}


@pytest.fixture
def seen(install):
    install("acme", PLUGIN)
    import et_passkit_acme

    return et_passkit_acme.SEEN


def test_one_stream_serves_all_passes_and_holds_batches_out(seen, monkeypatch):
    streams, gather = [], runner.gather
    monkeypatch.setattr(runner, "gather", lambda *args: streams.append(gather(*args)))
    lowered(enable=["acme.look", "acme.lookatall"])
    assert len(streams) == 1
    assert (seen["Look"][1].count, seen["LookAtAll"][1].count) == (6, 8)
    assert seen["LookAtAll"][0].high == torch.cat([x for (x,) in mlp()[1]]).max()


def test_a_pass_that_loses_accuracy_is_undone_and_says_why(seen):
    edge, records = lowered(enable=["acme.shift"])
    assert not records["acme.shift"].changed
    assert "on 2 held-out batches, SQNR goes from" in records["acme.shift"].remarks[0].text
    assert edge.to_executorch().buffer == lowered()[0].to_executorch().buffer


def test_on_the_float_graph_it_is_verified_like_any_pass(seen):
    with pytest.raises(VerificationError, match=r"acme\.droprelu"):
        lowered(enable=["acme.droprelu"])


def test_an_error_in_a_statistic_is_charged_to_its_own_pass(seen):
    with pytest.raises(PassError, match=r"acme\.crash.*my statistic"):
        lowered(enable=["acme.crash", "acme.look"])
    with pytest.warns(et_passkit.PasskitWarning, match=r"acme\.crash"):
        lowered(enable=["acme.crash", "acme.look"], on_failure="rollback")
    assert seen["Look"][1].count == 6


def test_ours_are_listed():
    plan = et_passkit.plan(U55)
    assert {step.name for step in (*plan.steps, *plan.off) if step.spec.calibrated} >= {
        "core.calibrate_masks",
        "core.leave_headroom",
        "core.round_weights",
        "core.share_weight_scales",
    }


@pytest.mark.main_version
def test_ours_run_in_order_and_can_be_disabled():
    names = ["core.leave_headroom", "core.round_weights"]
    edge, records = lowered(U85, "a16w8")
    assert [name for name in records if name in names and records[name].changed] == names
    assert all("quantized, on" in records[name].verdict.detail for name in names)
    for name in names:
        without, others = lowered(U85, "a16w8", disable=[name])
        assert name not in others
        assert without.to_executorch().buffer != edge.to_executorch().buffer


def test_without_verification_no_record_says_verified():
    _, records = lowered(quantizer="dynamic-w4", verify=False)
    assert records["core.round_weights"].verdict.status == "unchecked"
    assert "verified" not in {record.verdict.status for record in records.values()}
