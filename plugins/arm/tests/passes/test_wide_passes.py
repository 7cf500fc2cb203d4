"""The passes for 16 bits keep the meaning. The tests of the presets show what they gain."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import et_passkit
from et_passkit.lowering.lowered import history_of
from et_passkit.quantization.layers import layer_of
from et_passkit.testing import Case, assert_pass, trained
from support import U85, seeded

ops = torch.ops.quantized_decomposed


def check(name, forward, sizes=(2, 16, 8), parts=None, **options):
    return assert_pass(
        f"arm.{name}", *Case("", forward, sizes, parts=parts or {}).build(), **options
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: trained(nn.LayerNorm(8, eps=1e-12)),
        lambda: nn.LayerNorm((16, 8), eps=0.3, elementwise_affine=False),
        lambda: nn.RMSNorm(8),
    ],
)
def test_a_norm_is_widened(make):
    def forward(m, x):
        return m.norm(x * torch.logspace(-6, 3, 16)[:, None]), m.norm(x * 0)

    assert not check("wide_layer_norm", forward, parts={"norm": make}).find("layer_norm")


@pytest.mark.parametrize(
    ("forward", "sizes"),
    [
        (lambda m, x: (20 * x).softmax(-1), (2, 16, 8)),
        (lambda m, x: x.softmax(0), (300,)),
        (lambda m, x: functional.scaled_dot_product_attention(x, x, x), (1, 2, 5, 8)),
    ],
)
def test_a_softmax_is_widened(forward, sizes):
    assert len(check("wide_softmax", forward, sizes).find("reciprocal")) == 2


@pytest.mark.parametrize(
    ("forward", "sizes", "options", "remark"),
    [
        (lambda m, x: x.softmax(1), (2, 16, 8), {}, "not along the last dim"),
        (lambda m, x: x.softmax(-1), (2, 8), {"dynamic_shapes": ({0: Dim("n", max=9)},)}, "static"),
    ],
)
def test_other_softmaxes_are_refused(forward, sizes, options, remark):
    assert remark in str(check("wide_softmax", forward, sizes, fires=False, **options).remarks)


@pytest.mark.parametrize(("dtype", "fires"), [(torch.int16, True), (torch.int8, False)])
def test_only_a_change_of_width_becomes_a_product(dtype, fires):
    def forward(m, x):
        for grid in ((0.05, 3, -128, 127, torch.int8), (0.02, 0, -127, 127, dtype)):
            x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid)
        return x

    assert (
        bool(check("convert_by_product", forward, fires=fires, on_runtime=False).find("mul"))
        == fires
    )


@pytest.mark.main_version
def test_a_product_converts_faster_and_vela_s_cycles_are_traced_to_layers():
    model, batches = seeded(
        lambda: nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128)), (1, 32, 128)
    )

    def estimate(disable):
        options = {"quantizer": "a16w8", "overrides": {"2": "int8"}, "validation": False}
        edge, _ = et_passkit.measure(model, batches[0], U85, disable=disable, **options)
        return history_of(edge).unit.methods["forward"].estimate

    ours, rescaled = estimate([]), estimate(["arm.convert_by_product"])
    assert ours.value < rescaled.value
    assert sum(cost.value for cost in ours.operators) == pytest.approx(ours.value, rel=0.02)
    wide, narrow = sorted(ours.operators, key=lambda cost: -cost.value)[:2]
    assert [layer_of(cost.node)[1] for cost in (wide, narrow)] == ["0", "2"]
