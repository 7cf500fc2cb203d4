"""``audit=True`` on XNNPACK and Arm. Qualcomm's real faults are in that plugin's tests."""

import threading

import pytest
import torch
from executorch.backends.arm import _passes as arm
from executorch.backends.arm._passes import arm_pass_manager
from executorch.backends.xnnpack import _passes as xnnpack
from executorch.exir.pass_base import ExportPass, PassResult
from torch import nn

import et_passkit
from et_passkit import PasskitWarning, VerificationError, lower
from et_passkit.contracts.internal import intercepted
from et_passkit.engine import Program
from et_passkit.verification.comparison import Mismatch
from et_passkit.verification.evaluator import Semantics
from et_passkit.verification.lockstep import compare_in_lockstep
from support import U85, lower_on_example

pytestmark = pytest.mark.main_version


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 1, 1, groups=8)
        self.up, self.head = nn.ConvTranspose2d(8, 8, 3, 2, 1), nn.Linear(16, 5)

    def forward(self, x):
        y = self.stem(x).relu()
        y = self.up(y + self.depthwise(y).sigmoid() * 0.5)
        y = torch.cat(
            [nn.functional.max_pool2d(y, 3, 2, 1), nn.functional.avg_pool2d(y, 3, 2, 1)], 1
        )
        y = nn.functional.pad(y[..., 1:], (1, 0, 0, 1)).flatten(2)
        return self.head(y @ y.transpose(1, 2)).softmax(-1), y


def block():
    torch.manual_seed(0)
    return Block().eval(), (torch.randn(1, 3, 10, 10),)


def audited(plan):
    return [record for record in plan.report.passes if record.is_audited]


@pytest.mark.parametrize("target", ["xnnpack", U85])
def test_a_sound_backend_is_verified_and_left_as_it_was(target):
    seams = lambda: [dict(vars(owner)) for owner in (arm.ArmPassManager, arm_pass_manager, xnnpack)]  # noqa: E731
    plans, before = [et_passkit.plan(target, audit=flag) for flag in (False, True)], seams()
    plain, watched = (
        lower_on_example(*block(), plan, quantizer="int8", validation=False).to_executorch().buffer
        for plan in plans
    )
    assert plain == watched and seams() == before
    assert not audited(plans[0]) and plans[0].report.rewrites == plans[1].report.rewrites
    changed = [record for record in audited(plans[1]) if record.changed]
    assert {(r.stage, r.scope) for r in changed} == {
        ("pre_quant", "program"),
        ("post_quant", "delegate"),
    }
    assert [(r.name, r.verdict.detail) for r in changed if r.verdict.status != "verified"] == []


class WrongZeroPoint(ExportPass):
    def call(self, module):
        node = next(node for node in module.graph.nodes if "RESCALE" in str(node.target))
        node.update_arg(4, node.args[4] + 9)
        return PassResult(module, True)


def test_a_wrong_pass_in_the_tosa_dialect_is_named(monkeypatch):
    monkeypatch.setattr(arm_pass_manager, "_registered_pass_insertions", {})
    arm_pass_manager.register_pass_insertions_after(arm.ExirToTosaPass, [WrongZeroPoint()])
    built, before = (nn.Conv2d(3, 8, 3), (torch.randn(1, 3, 8, 8),)), dict(vars(arm.ArmPassManager))
    with pytest.raises(VerificationError, match="backend's pass WrongZeroPoint") as raised:
        lower_on_example(*built, U85, quantizer="int8", audit=True)
    assert raised.value.pass_name == "WrongZeroPoint" and dict(vars(arm.ArmPassManager)) == before
    plan = et_passkit.plan(U85, audit=True, on_failure="rollback")
    with pytest.warns(PasskitWarning, match="cannot do without it"):
        lower_on_example(*built, plan, quantizer="int8", validation=False)
    assert [r.name for r in audited(plan) if r.verdict.status == "failed"] == ["WrongZeroPoint"]


def test_a_backend_that_shows_nothing_says_so():
    plan = et_passkit.plan("core", audit=True)
    lower(nn.ReLU(), (torch.randn(3),), plan)
    (record,) = audited(plan)
    assert record.verdict.status == "unchecked" and "Toolchain.audit" in record.verdict.detail


def test_other_threads_are_not_intercepted():
    class Owner:
        def answer(self):
            return 1

    original, seen = Owner.answer, []
    with intercepted(Owner, "answer", lambda run, self: run(self) + 1):
        thread = threading.Thread(target=lambda: seen.append(Owner().answer()))
        thread.start(), thread.join()
        seen.append(Owner().answer())
    assert seen == [1, 2] and Owner.answer is original


def test_a_later_interception_runs_inside_an_earlier_one():
    class Owner:
        def answer(self):
            return 1

    with intercepted(Owner, "answer", lambda run, self: run(self) * 10):
        with intercepted(Owner, "answer", lambda run, self: run(self) + 1):
            assert Owner().answer() == 20
        assert Owner().answer() == 10
    missing = intercepted(Owner, "question", print)
    with pytest.raises(et_passkit.PasskitError, match="Owner has no question"), missing:
        pass


@pytest.mark.parametrize(
    ("rounding", "status"),
    [
        (lambda x: x.round(), "verified"),
        (lambda x: (x + 0.5).floor(), "verified"),
        (lambda x: x.round() + 1, None),
        (lambda x: (x * 0.9).round(), None),
    ],
    ids=["same", "other_ties", "zero_point", "scale"],
)
def test_other_rounding_is_excused_however_it_is_amplified(rounding, status):
    def program(rounding):
        class Chaotic(nn.Module):
            def forward(self, x):
                return (rounding(x / 4).to(torch.int8).float() * 100).sin()

        return Program(torch.export.export(Chaotic(), (x,)))

    x = torch.arange(-200.0, 200)
    compare = lambda: compare_in_lockstep(  # noqa: E731
        program(torch.round), program(rounding), Semantics(), [(x,)]
    )
    if status:
        assert compare().status == status
    else:
        with pytest.raises(Mismatch):
            compare()
