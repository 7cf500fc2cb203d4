"""A write reaches every view of its memory, also once a quantizer has put copies between them."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import et_passkit
from et_passkit.engine import Program, aliasing
from et_passkit.testing import Case, assert_pass
from et_passkit.verification.noise import sqnr_db
from support import HTP, U55, needs_qnn

NAME = "core.functionalize_views"
PARTS = {"a": lambda: nn.Conv2d(3, 8, 1), "b": lambda: nn.Conv2d(8, 4, 1)}


def between_layers(statements, **fields):
    scope = {"torch": torch}
    exec(f"def forward(m, x):\n y = m.a(x); {statements}; return m.b(y)", scope)
    parts = PARTS | {"state": lambda: torch.ones(2, 8, 6, 6)} if "state" in statements else PARTS
    return Case(
        statements, scope["forward"], lambda: torch.randn(2, 3, 6, 6), parts=parts, **fields
    )


WRITES = [
    "y[:, 0] = 0",
    "y[:, :2] *= 3",
    "y[:, 2:-1, 1:].relu_()",
    "y[..., ::2] = 1.5",
    "y[-1, :, 2].zero_()",
    "y[:, 1] = y[:, 2:4].sum(1)",
    "y[:, :3] = x[:1, :, :1]",
    "out = torch.zeros(2, 8, 6, 6); out[:, :4], out[:, 4:] = y[:, 4:], y[:, :4]; y = out",
    "y = y.detach(); left, right = y.chunk(2, 1); right.mul_(left); left.neg_()",
    "y = y.detach(); y.unbind(1)[3].add_(x[:, 0])",
    "y.narrow(2, -3, 2).sigmoid_()",
    "y.flatten(2).mT[:, :9].clamp_(min=0)",
    "y.view(2, -1).mul_(2)",
    "y.permute(0, 2, 3, 1)[..., 5].masked_fill_(x[:, 0] > 0, 2)",
    "y.diagonal(0, 2, 3).fill_(4)",
    "part = y[:, :1]; y.relu_(); y = y + part",
    "z = y.sin(); y.view(2, 8, 36).copy_(z.flatten(2)); z.neg_(); y = y * z",
    "y[:, 1:][:, [0, 2]] = 3",
    "m.state[:, :2] = y[:, :2].detach() + m.state[:, 2:4]; y = y + m.state",
    "x[:, 0] += 1; y = y + x[:, :1]",
]


@pytest.mark.parametrize("statements", WRITES)
def test_no_write_through_a_view_is_left(statements):
    outcome = assert_pass(
        NAME, *between_layers(statements).build(), target="xnnpack", on_runtime=False
    )
    program = Program(outcome.program)
    for writer in aliasing.writers(program.graph):
        (target,) = aliasing.written(writer)
        assert not aliasing.viewed(target) or aliasing.written(target), writer


@pytest.mark.parametrize("statements", ["y[:, :2] *= 3", "y[1:] = 0", "y.flatten(1)[:, 3] += 1"])
def test_a_dynamic_size_stays_dynamic(statements):
    sizes = ({0: Dim("n", min=3, max=9)},)
    model, _ = between_layers(statements).build()
    outcome = assert_pass(
        NAME,
        model,
        (torch.randn(4, 3, 6, 6),),
        dynamic_shapes=sizes,
        on_runtime=False,
        target="xnnpack",
    )
    x = torch.randn(7, 3, 6, 6)
    torch.testing.assert_close(outcome.program.module()(x), model(x))


@pytest.mark.parametrize(
    "statements", ["y.relu_()", "y = y[:, :8].relu_()", "m.state.add_(y.detach()); y = y + m.state"]
)
def test_a_write_that_is_read_only_through_its_result_stays(statements):
    assert_pass(NAME, *between_layers(statements).build(), fires=False, target="xnnpack")


def test_what_cannot_be_made_functional_is_refused_once_quantized():
    model, inputs = between_layers("y.as_strided((2, 144), (288, 1)).mul_(-3)").build()
    assert (
        "as_strided"
        in assert_pass(NAME, model, inputs, fires=False, target="xnnpack", on_runtime=False).remarks
    )
    with pytest.raises(et_passkit.AccuracyError):
        et_passkit.lower(model, inputs, "xnnpack", quantizer="int8", calibration=[inputs])


@pytest.mark.main_version
@pytest.mark.parametrize("statements", [WRITES[0], WRITES[1], WRITES[7], WRITES[-2]])
@pytest.mark.parametrize("target", ["xnnpack", U55, pytest.param(HTP, marks=needs_qnn)])
def test_it_survives_int8(statements, target):
    model, inputs = between_layers(statements).build()
    torch.manual_seed(0)
    data = [inputs, *((torch.randn_like(*inputs),) for _ in range(7))]
    edge = et_passkit.lower(
        model, inputs, target, quantizer="int8", calibration=data[:6], validation=False
    )
    with et_passkit.simulator(edge) as run:
        assert min(sqnr_db(model(*batch), run(*batch)) for batch in data[6:]) > 25
