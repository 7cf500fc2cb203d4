"""Passes that are wrong only at an edge, and right ones on programs that amplify rounding."""

import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import et_passkit
from et_passkit import PasskitWarning, PassSpec, VerificationError
from et_passkit.engine import operand
from et_passkit.testing import Case, fake_quantize, plan_of, trained
from support import (
    export,
    swapping,
)

aten = torch.ops.aten


def mutated(forward, target, edit, x=(64,), parts=None, dynamic_shapes=None, **fields):
    """Run a pre-quant pass that edits each call of an operator, and give its verdict."""

    def run(module):
        for node in module.graph.find_nodes(op="call_function", target=target):
            edit(node)

    make = x if callable(x) else lambda: torch.randn(x)
    made = plan_of(PassSpec("acme.mutant", lambda: run, **fields), stage="pre_quant")
    made.pre_quant(
        export(Case("", forward, make, parts=parts or {}, dynamic_shapes=dynamic_shapes))
    )
    return made.report.passes[0].verdict


def becomes(target, keep=None):
    def edit(node):
        node.target, node.args = target, node.args[:keep]

    return edit


def argument(position, new):
    return lambda node: node.update_arg(position, new)


def length(low, high):
    return {"x": (8,), "dynamic_shapes": ({0: Dim("n", min=low, max=high)},)}


def ramp(m, x):
    return torch.arange(x.shape[0]).clamp(max=100_000) * x


def where_to_product(node):
    node.target, node.args = aten.mul.Tensor, node.args[:2]


LINEAR = {"x": (4, 16), "parts": {"fc": lambda: nn.Linear(16, 16)}}
STRICT = aten.ge.Scalar, becomes(aten.gt.Scalar)
DEQUANTIZE = torch.ops.quantized_decomposed.dequantize_per_tensor.default
WRONG = {
    "largest_size": (ramp, aten.clamp.default, argument(2, 500), length(2, 512)),
    "unbounded_size": (ramp, aten.clamp.default, argument(2, 4096), length(2, None)),
    "smallest_size": (
        lambda m, x: x / torch.ones_like(x).sum().clamp(min=1),
        *(aten.clamp.default, argument(1, 3), length(2, 64)),
    ),
    "threshold": (lambda m, x: x >= 0.37, *STRICT, {}),
    "threshold_after_scaling": (lambda m, x: x * 4 >= 3.25, *STRICT, {}),
    "threshold_after_a_layer": (lambda m, x: m.fc(x) >= 0.37, *STRICT, LINEAR),
    "threshold_on_few_values": (lambda m, x: x >= 0.37, *STRICT, {"x": (2,)}),
    "tie": (lambda m, x: x[0] >= x[1], aten.ge.Tensor, becomes(aten.gt.Tensor), {"x": (2, 8)}),
    "far_bound": (lambda m, x: x.clamp(max=5000.0), aten.clamp.default, argument(2, 6000.0), {}),
    "epsilon": (lambda m, x: x / (x.abs().sum() + 1e-12), aten.add.Tensor, argument(1, 0.0), {}),
    "epsilon_after_a_layer": (
        lambda m, x: (y := m.fc(x)) / (y.abs().sum(-1, keepdim=True) + 1e-12),
        *(aten.add.Tensor, argument(1, 0.0), LINEAR),
    ),
    "epsilon_in_a_logarithm": (
        lambda m, x: (x.softmax(0) + 1e-20).log(),
        *(aten.add.Tensor, argument(1, 0.0), {}),
    ),
    "nan_guard": (
        lambda m, x: x.nan_to_num() + 1,
        *(aten.nan_to_num.default, becomes(aten.clone.default, 1), {}),
    ),
    "mask_as_a_product": (
        lambda m, x: torch.where(torch.arange(64) % 2 == 0, x, 0.0),
        *(aten.where.ScalarOther, where_to_product, {}),
    ),
    **{
        f"scale_in_{dtype}": (
            lambda m, x: x * 2.0,
            *(aten.mul.Tensor, argument(1, scale), {"x": lambda t=dtype: torch.randn(256).to(t)}),
        )
        for dtype, scale in ((torch.bfloat16, 2.06), (torch.float16, 2.01))
    },
    "exponent_in_a_tensor": (
        lambda m, x: (x ** torch.tensor(4.0)).mean() * x,
        *(aten.pow.Tensor_Tensor, becomes(aten.square.default, 1), {}),
    ),
    "zero_point": (lambda m, x: fake_quantize(x.tanh()), DEQUANTIZE, argument(2, 1), {}),
    "integers_that_are_all_zero": (
        lambda m, x: x.clamp(max=50),
        *(aten.clamp.default, argument(2, 1), {"x": lambda: torch.zeros(8, dtype=torch.long)}),
    ),
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_pass_that_is_wrong_only_at_an_edge_is_caught(kind):
    *mutation, how = WRONG[kind]
    with pytest.raises(VerificationError):
        mutated(*mutation, **how)


def test_a_pass_that_assumes_finite_values_says_so():
    *mutation, _ = WRONG["mask_as_a_product"]
    with pytest.raises(VerificationError, match="assumes_finite=True"):
        mutated(*mutation)
    assert mutated(*mutation, assumes_finite=True).status == "verified"


def test_a_plugin_that_admits_an_old_host_gets_the_same_verifier(install):
    source = """
    import torch

    def multiplies(module):
        for node in module.graph.nodes:
            if node.target == torch.ops.aten.where.ScalarOther:
                node.target, node.args = torch.ops.aten.mul.Tensor, node.args[:2]

    @hookimpl
    def pre_quant_passes(context):
        return [PassSpec("acme.a", multiplies)]
    """
    install("acme", source, requires="et-passkit>=0.1")
    made = et_passkit.plan("acme", only=["acme.a"], on_failure="rollback")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PasskitWarning)
        made.pre_quant(export(Case("", WRONG["mask_as_a_product"][0], (64,))))
    assert made.report.verdict == "rolled back"


def test_sizes_that_are_too_large_to_try_are_named():
    found = mutated(
        lambda m, x: (x * x).abs(), aten.abs.default, becomes(aten.relu.default), **length(2, None)
    )
    assert "was not tried above 65537" in found.detail


def conv_norm(inputs=3, outputs=8, dtype=torch.float32):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3), trained(nn.BatchNorm2d(outputs))).to(dtype)


def laplacian():
    layers = conv_norm(1, 1)
    layers[0].weight.data = torch.tensor([[[[0.1, 0.3, 0.1], [0.3, -1.6, 0.3], [0.1, 0.3, 0.1]]]])
    return layers


def pixels(dtype):
    return lambda: torch.randint(256, (1, 3, 8, 8)).to(dtype)


@pytest.mark.parametrize(
    "case",
    [
        *(
            Case(name, forward, (1, 3, 48, 48), parts={"body": conv_norm})
            for name, forward in {
                "argsort": lambda m, x: m.body(x).flatten(1).argsort(),
                "gather_by_rank": lambda m, x: x.flatten()[m.body(x).flatten().topk(4000)[1] % 99],
                "nonzero": lambda m, x: (m.body(x) * 1000).floor().remainder(2).nonzero(),
                "long_sum": lambda m, x: m.body(x).sum() - m.body(x).flatten().cumsum(0)[-1],
                "quantized": lambda m, x: fake_quantize(m.body(x), 1e-3).sum(),
            }.items()
        ),
        Case(
            "cancellation",
            lambda m, x: m.body(x),
            lambda: 200 + torch.randn(1, 1, 32, 32),
            parts={"body": laplacian},
        ),
        *(
            Case(str(t), lambda m, x: m.body(x.float() / 256), pixels(t), parts={"body": conv_norm})
            for t in (torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.float8_e5m2)
        ),
    ],
    ids=str,
)
def test_a_right_fold_raises_no_alarm(case):
    made = et_passkit.plan("xnnpack")
    made.pre_quant(export(case))
    assert made.report.verdict == "verified"


def test_a_long_sum_in_another_order_raises_no_alarm():
    def pooled(node, edit):
        return edit.emit(lambda x: functional.avg_pool2d(x, 256), operand(node))

    made = plan_of(swapping("mean", pooled), stage="pre_quant")
    case = Case("", lambda m, x: (x * 0.3).mean((2, 3), True), lambda: torch.ones(1, 2, 256, 256))
    made.pre_quant(export(case))
    assert made.report.verdict == "verified"


def test_a_formula_that_cancels_where_the_old_one_did_not_is_caught():
    def by_moments(node, edit):
        return edit.emit(lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, operand(node))

    case = Case("", lambda m, x: x.var(-1, correction=0), lambda: 3000 + torch.randn(8, 64))
    with pytest.raises(VerificationError):
        plan_of(swapping("var", by_moments), stage="pre_quant").pre_quant(export(case))


def test_a_loop_that_never_ends_on_a_probe_leaves_the_pass_unchecked():
    def doubled_until_large(m, x):
        y = x.sin().clone().abs() * x.max().relu().floor()
        return torch.while_loop(lambda y: y.max() < 100, lambda y: (y * 2,), (y,))[0]

    made = et_passkit.plan("core")
    made.pre_quant(export(Case("", doubled_until_large, (4,))))
    verdict = made.report.passes[0].verdict
    assert verdict.status == "unchecked"
    assert "does not end in 1,000 iterations" in verdict.detail


def test_a_new_operator_without_a_kernel_is_unchecked_until_it_is_given_one():
    @torch.library.custom_op("passkit_test::rectify", mutates_args=(), device_types="xpu")
    def rectify(x: torch.Tensor) -> torch.Tensor:
        raise AssertionError("there is no such device")

    def kernel(node, args, kwargs):
        return args[0].relu() if node.target is target else NotImplemented

    rectify.register_fake(torch.empty_like)
    target = torch.ops.passkit_test.rectify.default
    mutation = lambda m, x: x.relu(), aten.relu.default, becomes(target)
    found = mutated(*mutation)
    assert (found.status, "rectify" in found.detail) == ("unchecked", True)
    assert mutated(*mutation, kernel=kernel).status == "verified"
