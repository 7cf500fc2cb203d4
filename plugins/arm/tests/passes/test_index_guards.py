"""Integers that the backend gets wrong, on the TOSA reference model and the runtime."""

import pytest
import torch
from torch import nn

import et_passkit
from et_passkit import PasskitWarning
from et_passkit.testing import Case, assert_pass
from support import U55, U85

pytestmark = pytest.mark.main_version
REPEATED = torch.tensor([1, 1, -2, 3])


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, rows):
        return self.layer(x).index_put_((rows,), x[:4], accumulate=True)


def cost(model, inputs, target, **options):
    data = {"quantizer": "int8", "calibration": [inputs], "simulator": "tosa"}
    return et_passkit.measure(model, inputs, target, **data | options)[1]


@pytest.mark.parametrize("target", [U55, U85, "arm:vgf"])
def test_a_repeated_index_counts_each_time(target):
    torch.manual_seed(0)
    model, inputs = Accumulating(), (torch.randn(5, 4), REPEATED.int() % 5)
    assert cost(model, inputs, target).sqnr_db > 35
    with pytest.warns(PasskitWarning, match="mostly noise|UNPREDICTABLE"):
        cost(model, inputs, target, disable=["arm.guard_accumulation"])


@pytest.mark.parametrize(
    ("forward", "fires"),
    [
        (lambda m, x: x.index_put((m.rows, m.rows), x[0, :1], True), True),
        (lambda m, x: x.index_put_((m.rows,), x[0] * 2, True) + 1, True),
        (lambda m, x: torch.dropout(x, 0.5, False).index_put_((m.rows,), x[0] * 2, True), True),
        (lambda m, x: torch.ops.aten.index_put(x, [None, m.rows], x[:, :1], True), True),
        (lambda m, x: x.index_put((m.rows[1:3],), x[0]), False),
        (lambda m, x: x.index_put((x > 0,), x[0, 0], True), False),
    ],
)
def test_only_sums_by_position_are_restated(forward, fires):
    case = Case("", forward, (5, 5), parts={"rows": REPEATED.clone})
    assert_pass("arm.guard_accumulation", *case.build(), target=U85, fires=fires)


def test_a_mean_of_integers_is_right_on_vgf():
    case = Case("", lambda m, x: x.mean(dtype=torch.float32), lambda: torch.arange(50).view(5, 10))
    assert cost(*case.build(), "arm:vgf").sqnr_db > 40
    with pytest.warns(PasskitWarning, match="mostly noise"):
        cost(*case.build(), "arm:vgf", disable=["arm.guard_integer_mean"])
