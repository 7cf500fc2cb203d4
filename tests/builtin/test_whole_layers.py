"""What would cut a transformer's delegate on XNNPACK stays inside it."""

import random

import pytest
import torch
from torch import nn
from torch.export import Dim

import et_passkit
from et_passkit.testing import Case, assert_pass, trained

DYNAMIC = ({1: Dim("tokens", min=1, max=16)},)


def case(name, forward, **parts):
    parts = {"a": lambda: nn.Linear(8, 12), **parts}
    return Case(name, forward, lambda: torch.randn(1, 5, 8), parts=parts, dynamic_shapes=DYNAMIC)


def halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def product(first, second, third):
    return first * second + third


def regrouped(x):
    return x.view(1, -1, 6, 2).transpose(1, 2).reshape(3, 2, -1, 2).transpose(1, 2)


FIRING = [
    ("rotate_features", case("halves", lambda m, x: halves(m.a(x).relu()) + 1.0)),
    ("rotate_features", case("neighbours", lambda m, x: neighbours(m.a(x).relu()) + 1.0)),
    ("average_rows", case("mean", lambda m, x: m.a(x).mean(-1) + 1.0)),
    (
        "average_rows",
        case("norm", lambda m, x: m.n(m.a(x) + 50.0), n=lambda: trained(nn.LayerNorm(12))),
    ),
    ("expand_powers", case("cube", lambda m, x: m.a(x) ** 3.0)),
    (
        "infer_sizes",
        case("heads", lambda m, x: m.a(x).view(1, x.shape[1], 3, 4).unsqueeze(1) + 1.0),
    ),
    ("merge_transposes", case("groups", lambda m, x: regrouped(m.a(x)) + 1.0)),
    ("merge_transposes", case("undone", lambda m, x: m.a(x).mT.unsqueeze(1).mT + 1.0)),
    ("split_projections", case("chunks", lambda m, x: product(*m.a(x).chunk(3, -1)))),
    ("split_projections", case("slices", lambda m, x: (y := m.a(x))[..., :6] * y[..., 6:])),
]


@pytest.mark.parametrize(("name", "model"), FIRING, ids=str)
def test_a_layer_is_one_delegate_at_every_length(name, model):
    module, inputs = model.build()
    edge = et_passkit.lower(module, inputs, "xnnpack", dynamic_shapes=DYNAMIC)
    assert f"xnnpack.{name}" in [record.name for record in edge.report.passes if record.changed]
    assert (edge.report.cost.delegates, edge.report.cost.cpu_operators) == (1, 0)
    with et_passkit.simulator(edge) as run:
        for x in (torch.randn(1, count, 8) for count in (16, 1, 7)):
            torch.testing.assert_close(run(x), module(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("rotate_features", case("no sign", lambda m, x: torch.cat(x.chunk(2, -1)[::-1], -1))),
        ("average_rows", case("tokens", lambda m, x: x.mean(1))),
        (
            "merge_transposes",
            case("across", lambda m, x: m.a(x).view(-1, 3, 4).mT.reshape(-1, 3, 4).mT),
        ),
        ("expand_powers", case("root", lambda m, x: x.abs() ** 2.5)),
        ("split_projections", case("overlap", lambda m, x: (y := m.a(x))[..., :8] * y[..., 4:])),
        ("hoist_last_token", case("feature", lambda m, x: m.a(x)[..., 0])),
        ("hoist_last_token", case("read twice", lambda m, x: ((y := m.a(x))[:, -1], y.sum(1)))),
    ],
    ids=str,
)
def test_a_near_miss_stays(name, model):
    options = {"dynamic_shapes": DYNAMIC, "on_runtime": False}
    assert_pass(f"xnnpack.{name}", *model.build(), fires=False, **options)


def test_the_head_sees_only_the_last_token():
    model = case("", lambda m, x: (m.a(x) / 3).tanh()[:, -1])
    outcome = assert_pass("xnnpack.hoist_last_token", *model.build(), dynamic_shapes=DYNAMIC)
    assert [tuple(layer.meta["val"].shape) for layer in outcome.find("linear")] == [(1, 12)]


def test_random_runs_of_views_and_transposes_keep_their_meaning():
    chance = random.Random(0)

    def step():
        sizes = chance.choice([(6, 4, 5), (2, 3, 20), (2, 3, 2, 2, 5), (12, 1, 10), (4, 30)])
        return chance.sample(sizes, len(sizes)), chance.sample(range(len(sizes)), len(sizes))

    def moved(x, steps):
        for sizes, order in steps:
            x = x.reshape(sizes).permute(order)
        return x + 1.0

    runs = [[step() for _ in range(chance.randint(2, 3))] for _ in range(40)]
    model = Case("", lambda m, x: [moved(x, steps) for steps in runs], (120,))
    edge = et_passkit.lower(*(built := model.build()), "xnnpack")
    (record,) = (own for own in edge.report.passes if own.name == "xnnpack.merge_transposes")
    assert 5 < record.rewrites < len(runs)
    with et_passkit.simulator(edge) as run:
        assert all(map(torch.equal, run(*built[1]), built[0](*built[1])))
