"""A module that has been through the pre-quant passes can still be trained."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import et_passkit
from et_passkit import PassSpec
from et_passkit.engine import Rewrite, arguments, float_weight
from et_passkit.testing import Case, plan_of, trained
from support import U55, export


def conv(*sizes, **options):
    return lambda: nn.Conv2d(*sizes, **options)


def attention(m, x):
    q, k, v = m.a(m.b(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    return q * k + v


def handwritten_norm(m, x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt() * m.a.weight + m.a.bias


def rewritten(case, target, frozen=()):
    model, inputs = case.build()
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    plan = et_passkit.plan(target) if isinstance(target, str) else target
    module = plan.pre_quant(torch.export.export(model, inputs).module(check_guards=False))
    return model, module, inputs, {record.name for record in plan.report.passes if record.changed}


def learning(module, inputs):
    """The sizes of the weights that get a gradient."""
    module(*inputs).square().sum().backward()
    return sorted(weight.numel() for weight in module.parameters() if weight.grad is not None)


IMAGE = (1, 3, 16, 16)
ONLY_MOVED = {
    "arm.gather_patches": Case("", lambda m, x: m.a(x), IMAGE, parts={"a": conv(3, 8, 8, 8)}),
    "core.fold_space_to_depth": Case(
        "", lambda m, x: m.a(functional.pixel_unshuffle(x, 2)), IMAGE, parts={"a": conv(12, 8, 1)}
    ),
    "core.fold_channel_shuffle": Case(
        "",
        lambda m, x: functional.channel_shuffle(m.a(x).relu(), 2),
        IMAGE,
        parts={"a": conv(3, 8, 3, padding=1)},
    ),
    "arm.split_depth_to_space": Case(
        "", lambda m, x: functional.pixel_shuffle(m.a(x), 2), IMAGE, parts={"a": conv(3, 12, 1)}
    ),
    "core.split_linear": Case(
        "", attention, (1, 4, 8), parts={"a": lambda: nn.Linear(8, 24), "b": nn.Identity}
    ),
    "qualcomm.recompose_layer_norm": Case(
        "", handwritten_norm, (2, 8), parts={"a": lambda: trained(nn.LayerNorm(8))}
    ),
}


@pytest.mark.parametrize("name", ONLY_MOVED)
def test_exactly_the_values_that_trained_still_do(name):
    target = "qualcomm" if name.startswith("qualcomm") else U55
    model, module, inputs, fired = rewritten(ONLY_MOVED[name], target)
    assert name in fired
    assert sum(learning(module, inputs)) == sum(weight.numel() for weight in model.parameters())


def test_a_frozen_weight_stays_frozen_beside_a_bias_that_trains():
    _, module, inputs, _ = rewritten(ONLY_MOVED["core.fold_channel_shuffle"], U55, ["a.weight"])
    assert learning(module, inputs) == [8]


def test_a_shared_layer_stays_shared():
    case = Case("", lambda m, x: m.a(x.sin()) * m.a(x.cos()), IMAGE, parts={"a": conv(3, 8, 8, 8)})
    _, module, inputs, fired = rewritten(case, U55)
    assert "arm.gather_patches" in fired
    assert learning(module, inputs) == [8, 8 * 3 * 8 * 8]


@pytest.mark.parametrize(
    ("name", "norm"),
    [("core.fold_batch_norm", nn.BatchNorm1d), ("core.fold_layer_norm_affine", nn.LayerNorm)],
)
def test_a_layer_that_absorbs_a_norm_trains(name, norm):
    def forward(m, x):
        return m.b(m.a(x)) if norm is nn.BatchNorm1d else m.a(m.b(x))

    parts = {"a": lambda: nn.Linear(8, 8, bias=False), "b": lambda: trained(norm(8))}
    _, module, inputs, fired = rewritten(Case("", forward, (2, 8), parts=parts), U55)
    assert name in fired
    assert learning(module, inputs) == [8, 64]


def test_a_plugin_that_names_no_sources_keeps_its_weights_training():
    class Transposed(Rewrite):
        anchors = ("linear",)

        def match(self, node, program):
            return node

        def replace(self, node, edit):
            weight = float_weight(arguments(node)["weight"], edit.program)
            edit.replace(node, edit.emit(torch.matmul, arguments(node)["input"], weight.T))

    case = Case("", lambda m, x: m.a(x), (2, 8), parts={"a": lambda: nn.Linear(8, 4, bias=False)})
    _, module, inputs, _ = rewritten(
        case, plan_of(PassSpec("acme.a", Transposed), stage="pre_quant")
    )
    assert learning(module, inputs) == [32]


@pytest.mark.parametrize("target", [U55, "qualcomm", "xnnpack"])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(m.a(x).detach().repeat(1, 4, 1, 1)),
        lambda m, x: m.b(functional.pixel_unshuffle(m.a(x), 2).detach()),
        lambda m, x: m.b(
            m.a(x).view(1, 3, 8, 2, 8, 2).detach().permute(0, 1, 3, 5, 2, 4).reshape(1, 12, 8, 8)
        ),
        lambda m, x: m.b(functional.conv2d(x, m.a.weight.detach()).repeat(1, 4, 1, 1)),
    ],
    ids=["value", "after_a_gather", "inside_a_gather", "weight"],
)
def test_a_detach_still_stops_gradients(forward, target):
    case = Case("", forward, IMAGE, parts={"a": conv(3, 3, 1), "b": conv(12, 4, 1)})
    _, module, inputs, _ = rewritten(case, target)
    assert learning(module, inputs) == [4, 48]


def test_the_program_of_the_caller_keeps_its_flags():
    program = export(ONLY_MOVED["arm.gather_patches"])
    program.state_dict["a.bias"].requires_grad_(False)
    result = et_passkit.plan(U55).pre_quant(program)
    assert [weight.requires_grad for weight in program.state_dict.values()] == [True, False]
    assert sum(weight.requires_grad for weight in result.state_dict.values()) == 1
