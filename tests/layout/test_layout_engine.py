"""The layout engine through its public API, with rules that are not Arm's."""

import itertools
import math
import random

import pytest
import torch
from executorch.exir import to_edge
from torch import nn
from torch.nn import functional

import et_passkit
from et_passkit import PasskitError, PassSpec
from et_passkit.engine import is_tensor, op_name, shape
from et_passkit.layout import CHANNELS_LAST, AssignLayout, LayoutRules, run_stored
from et_passkit.testing import Case, plan_of
from et_passkit.testing.conformance import for_random_graphs
from support import edge_of

SOUND_PLUGIN = """
import functools
from et_passkit.engine import op_name
from et_passkit.layout import AssignLayout, LayoutRules, stored_meaning

def pins(node):
    if op_name(node) == "convolution":
        return {"input": (0, 2, 1), "weight": (2, 1, 0), "output": (0, 2, 1)}

RULES = LayoutRules("sound_order", {3: (0, 2, 1)}, pins)

@hookimpl
def annotate_layout(context):
    meaning = functools.partial(stored_meaning, RULES)
    return [PassSpec("sound.layout", lambda: AssignLayout(RULES), meaning=meaning)]
"""
IMAGE_PINS = dict.fromkeys(("input", "weight", "output"), CHANNELS_LAST)
RULES = LayoutRules(
    "order", {4: CHANNELS_LAST}, lambda n: IMAGE_PINS if op_name(n) == "convolution" else None
)


def stored(program):
    return plan_of(PassSpec("test.layout", lambda: AssignLayout(RULES)), verify=False).preprocess(
        program
    )


def test_a_plugin_with_channels_last_sound(install):
    install("sound", SOUND_PLUGIN)
    from et_passkit_sound import RULES as rules

    def forward(m, x):
        y = m.second(m.first(x).relu() * m.gain)
        return torch.cat([y, y.sin()], 1).mean(-1)

    parts = {
        "first": lambda: nn.Conv1d(4, 6, 3),
        "second": lambda: nn.Conv1d(6, 6, 3),
        "gain": lambda: torch.rand(6, 1),
    }
    case, plan = Case("", forward, (2, 4, 10), parts=parts), et_passkit.plan("sound")
    program = plan.preprocess(edge_of(case).exported_program())
    model, inputs = case.build()
    assert (plan.report.verdict, rules.traffic(program).transposes) == ("verified", 1)
    torch.testing.assert_close(run_stored(program, inputs, rules), [model(*inputs)])


def test_random_graphs_run_as_stored():
    checked = []

    def check(case):
        model, inputs = case.build()
        try:
            edge = to_edge(torch.export.export(model, inputs, dynamic_shapes=case.dynamic_shapes))
        except Exception:
            return
        program = edge.exported_program()
        actual = run_stored(stored(program), case.build()[1], RULES)
        expected = model(*inputs)
        expected = list(expected) if isinstance(expected, tuple) else [expected]
        torch.testing.assert_close(
            actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True, msg=str(case)
        )
        checked.append(case)

    for_random_graphs(check, 25, seed=3)
    assert len(checked) >= 20


def tangle(seed):
    """Few nodes of unlike sizes, with shared values, so that where to cut matters."""

    def forward(m, x):
        choose, values = random.Random(seed).choice, [x]
        for _ in range(8):
            a = choose(values[-3:])
            b = choose([value for value in values if value.shape == a.shape])
            n, c, h, w = a.shape
            steps = [
                lambda a=a, c=c: functional.conv2d(a, m.weight[: choose([2, 6]), :c]),
                lambda a=a: a.sin(),
                lambda a=a, b=b: a + b,
                lambda a=a, b=b: torch.cat([a, b], 2),
                lambda a=a: a[:, :, 1:] if a.shape[2] > 2 else a.cos(),
                lambda a=a, sizes=(n, c, w, h): a.view(sizes),
                lambda a=a, sizes=(n, w, h, c): a.view(sizes),
                lambda a=a: a.roll(1, 1),
            ]
            values.append(choose(steps)())
        return sum(value.sum() for value in values[1:-1:3]), values[-1]

    return Case(
        f"seed {seed}", forward, (1, 4, 3, 2), parts={"weight": lambda: torch.randn(6, 32, 1, 1)}
    )


def fewest_bytes(graph):
    """Try every order for every node, judging byte sequences by looking at real tensors."""

    def sequence(sizes, last):
        positions = torch.arange(math.prod(sizes)).view(sizes)
        return tuple(
            (positions.permute(CHANNELS_LAST) if last and len(sizes) == 4 else positions)
            .flatten()
            .tolist()
        )

    weights = {node for node in graph.nodes if node.name == "b_weight"}
    for node in graph.nodes:
        if node.op == "call_function" and weights.issuperset(node.all_input_nodes):
            weights.add(node)
    nodes = [node for node in graph.nodes if node not in weights]
    sequences = {
        (n, last): sequence(shape(n), last) for n in filter(is_tensor, nodes) for last in (0, 1)
    }

    def options(node):
        if op_name(node) == "convolution":
            return [(1, 1)]
        if op_name(node) == "view":
            pairs = itertools.product((0, 1), repeat=2)
            return [(r, w) for r, w in pairs if sequences[node.args[0], r] == sequences[node, w]]
        flexible = op_name(node) in ("sin", "cos", "add", "cat", "slice", "sum")
        return (
            [(0, 0), (1, 1)] if flexible and len(shape(node.all_input_nodes[0])) == 4 else [(0, 0)]
        )

    def moved(choices):
        chosen = dict(zip(nodes, choices, strict=True))
        return sum(
            4 * len(sequences[node, 0])
            for node in filter(is_tensor, nodes)
            if any(
                sequences[node, chosen[user][0]] != sequences[node, chosen[node][1]]
                for user in node.users
            )
        )

    return min(map(moved, itertools.product(*map(options, nodes))))


@pytest.mark.parametrize("case", map(tangle, range(16)), ids=str)
def test_the_bytes_moved_are_the_brute_force_minimum(case):
    program = edge_of(case).exported_program()
    assert RULES.traffic(stored(program)).bytes == fewest_bytes(program.graph)


def test_wrong_rules_are_explained():
    with pytest.raises(PasskitError, match="no order for rank 4"):
        LayoutRules("order", {4: (0, 2, 1)}, lambda node: None)
    rules = LayoutRules("order", {4: CHANNELS_LAST}, lambda node: {"kernel": CHANNELS_LAST})
    with pytest.raises(PasskitError, match="pin kernel of sin, whose arguments are input"):
        plan_of(PassSpec("test.layout", lambda: AssignLayout(rules))).transform(
            edge_of(Case("", lambda m, x: x.sin()))
        )
