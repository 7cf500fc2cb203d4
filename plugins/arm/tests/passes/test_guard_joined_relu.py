"""A ReLU that shares its scale, through the quantizer, Vela and the reference model."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import et_passkit
from et_passkit.testing import Case
from support import U55

pytestmark = pytest.mark.main_version
PARTS = dict.fromkeys("ab", lambda: nn.Conv2d(4, 4, 1)) | {"c": lambda: nn.Linear(6, 6)}


def built(forward):
    return Case("", forward, lambda: torch.randn(1, 4, 6, 6), parts=PARTS).build()


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: torch.cat([x, functional.relu6(m.a(x))], 2),
        lambda m, x: m.b(torch.cat([m.a(x).relu_()[:, :2], x[:, 2:]], 1)),
        lambda m, x: torch.stack([m.b(x), functional.max_pool2d(m.a(x).relu(), 3, 1, 1)]),
        lambda m, x: torch.cat([m.b(9 * x).relu(), functional.relu6(m.a(9 * x), inplace=True)], 1),
        lambda m, x: functional.pad(m.a(x).relu(), (1, 1), value=-1.0),
        lambda m, x: torch.cat([x, (m.a(x) + x).relu()], 1),
        lambda m, x: torch.cat([x, m.c(x).relu()], 1),
    ],
    ids=["input", "slices", "pooled", "wider", "padded", "sum", "linear"],
)
def test_it_is_right_and_whole(forward):
    _, cost = et_passkit.measure(*built(forward), U55, quantizer="int8")
    assert (cost.delegates, cost.cpu_operators) == (1, 0) and cost.sqnr_db > 28


@pytest.mark.parametrize(
    "forward",
    [lambda m, x: torch.cat([m.a(x).relu(), m.b(x).relu()], 1), lambda m, x: m.a(x).relu() + x],
)
def test_one_that_sets_its_own_scale_stays(forward):
    edge, _ = et_passkit.measure(*built(forward), U55, quantizer="int8", validation=False)
    (record,) = (r for r in edge.report.passes if r.name == "arm.guard_joined_relu")
    assert not record.changed


def test_in_sixteen_bits():
    model = built(lambda m, x: torch.cat([x, m.a(x).relu()], 1))
    _, cost = et_passkit.measure(*model, U55, quantizer="a16w8")
    assert (cost.delegates, cost.cpu_operators) == (1, 0) and cost.sqnr_db > 40
