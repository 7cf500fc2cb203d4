"""`prepare_qat`: what is trained is what ships."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import et_passkit
from et_passkit import PasskitError
from et_passkit.testing import trained
from et_passkit.verification.noise import sqnr_db
from support import HTP, U55, lower_on_example, needs_qnn, seeded


def net():
    stem = nn.Conv2d(3, 8, 4, 4), trained(nn.BatchNorm2d(8)), nn.ReLU(), nn.Dropout()
    return nn.Sequential(*stem, nn.Flatten(), nn.Linear(8 * 4 * 4, 4))


@pytest.mark.parametrize(
    "target", [U55, "xnnpack", pytest.param(HTP, marks=[needs_qnn, pytest.mark.main_version])]
)
def test_training_reaches_every_weight_and_the_result_ships(target):
    model, batches = seeded(net, (1, 3, 16, 16), 16)
    before, x = copy.deepcopy(model.train().state_dict()), torch.cat([x for (x,) in batches])
    student = et_passkit.prepare_qat(model, batches[0], target, calibration=batches)
    wanted, optimizer = (
        x.mean((2, 3)) @ torch.randn(3, 4),
        torch.optim.Adam(student.parameters(), 3e-3),
    )
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        (loss := functional.mse_loss(student(x), wanted)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 3
    learnt = list(student.parameters())
    assert len(learnt) == 4 and all(p.grad.any() for p in learnt)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    edge = et_passkit.lower(student, batches[0], target)
    with torch.no_grad(), et_passkit.simulator(edge) as simulator:
        assert simulator.is_simulated
        student(x)  # The weights' scales follow their last step.
        assert sqnr_db(student.eval()(x), torch.cat([simulator(*b) for b in batches])) > 25


def test_the_rewrites_are_in_place_and_any_batch_gives_the_same():
    model, batches = seeded(net, (2, 3, 16, 16), 3)
    plan = et_passkit.plan(U55)
    student = et_passkit.prepare_qat(model, batches[0], plan, calibration=batches).eval()
    assert "arm.gather_patches" in {record.name for record in plan.report.passes if record.changed}
    x = torch.cat([x for (x,) in batches])
    each = torch.cat([student(*batch) for batch in batches])
    assert sqnr_db(each[:5], student(x[:5])) > 40
    assert 25 < sqnr_db(model(x), each) < 60  # It rounds.
    with pytest.raises(PasskitError, match="Change only their first axis"):
        student(x[..., :8])


def test_lower_refuses_what_would_undo_the_training():
    model, (inputs,) = seeded(lambda: nn.Linear(4, 4), (1, 4), 1)
    student = et_passkit.prepare_qat(model, inputs, "xnnpack")
    with pytest.raises(PasskitError, match="trained with the quantizer of xnnpack"):
        et_passkit.lower(student, inputs, U55)
    with pytest.raises(PasskitError, match="Training has set"):
        lower_on_example(student, inputs, "xnnpack", quantizer="dynamic-w8")
    with pytest.raises(PasskitError, match="the inputs that will ship"):
        et_passkit.lower(student, (torch.ones(2, 4),), "xnnpack")


def test_a_fixed_kernel_is_no_parameter():
    model, (inputs,) = seeded(lambda: nn.Conv2d(3, 8, 3, padding=1), (1, 3, 32, 32), 1)
    plan = et_passkit.plan(U55)
    student = et_passkit.prepare_qat(model, inputs, plan)
    assert "arm.transpose_inputs" in {r.name for r in plan.report.passes if r.changed}
    assert [weight.requires_grad for weight in student.parameters()] == [True, True]
    assert et_passkit.measure(student, inputs, U55)[1].cpu_operators == 0
    with pytest.raises(PasskitError, match="no weight to train"):
        et_passkit.prepare_qat(model.requires_grad_(False), inputs, U55)
