import pytest
import torch
from executorch.exir import to_edge
from torch import nn
from torch.export import Dim
from torch.nn import functional

import et_passkit
from benchmarks import zoo
from et_passkit.engine import Program, is_tensor, only_user, op_name, operand
from et_passkit.layout import CHANNELS_LAST, run_stored
from et_passkit.testing import Case, assert_pass, assert_same_meaning, fake_quantize, trained
from et_passkit_arm.layout import RULES
from et_passkit_arm.toolchain.ethos_u import EthosU
from support import lower_on_example

NAME = "arm.annotate_channels_last"
PLANAR = (0, 1, 2, 3)
PARTS = {
    "conv": lambda: nn.Conv2d(3, 4, 3, padding=1),
    "next": lambda: nn.Conv2d(4, 4, 1),
    "norm": lambda: trained(nn.BatchNorm2d(4)),
    "kernel": lambda: nn.Parameter(torch.randn(4, 1, 3, 3)),
    "plane": lambda: nn.Parameter(torch.randn(4, 4, 4)),
}
DYNAMIC = ({0: Dim("n", max=4), 2: Dim("h", min=4, max=8)},)


def case(name, tail, dynamic_shapes=None):
    """``tail`` follows a convolution. Every size is 4 there, so shapes cannot give a fault away."""

    def forward(m, x):
        return tail(m, m.conv(x))

    return Case(name, forward, (4, 3, 4, 4), parts=PARTS, dynamic_shapes=dynamic_shapes)


def shuffle(m, y):
    return m.next(y.view(-1, 2, 2, *y.shape[2:]).transpose(1, 2).reshape(y.shape))


def shared_kernel(m, y):
    return functional.conv2d(y, m.kernel, groups=4) + functional.conv2d(y[:, :1], m.kernel)


def branches(m, y):
    return torch.cond(y.sum() > 0, lambda t: m.next(t).relu(), lambda t: t.flip(1), (y,))


def tokens_and_back(m, y):
    tokens = y.flatten(2).transpose(1, 2).sin()
    return m.next(tokens.transpose(1, 2).reshape(y.shape))


def quantized_tokens(m, y):
    tokens = fake_quantize(fake_quantize(fake_quantize(y).flatten(2)).transpose(1, 2))
    return tokens.sin()


# With the transposes that each needs when the boundary is free.
CASES = [
    (case("to_5d_and_back", lambda m, y: m.next(y.view(4, 2, 2, 4, 4).sin().view(4, 4, 4, 4))), 2),
    (case("idle_squeeze", lambda m, y: m.next(y.squeeze(1))), 0),
    (case("select_channel", lambda m, y: y[:, 1]), 0),
    (case("select_row", lambda m, y: y[:, :, 1]), 1),
    (case("spatial_mean", lambda m, y: y.mean((2, 3))), 0),
    (case("sum_over_rows", lambda m, y: y.sum(-2)), 1),
    (case("keepdim", lambda m, y: m.next(y - y.amax(1, keepdim=True))), 0),
    (case("broadcast_vector", lambda m, y: m.next(y * y.mean((0, 2, 3)))), 0),
    (case("broadcast_constant", lambda m, y: m.next(y * m.plane)), 0),
    (case("broadcast_rank_3", lambda m, y: m.next(y + y[:, 0].sin())), 1),
    (case("cat_and_slice", lambda m, y: m.next(torch.cat([y[:, 2:], y[:, :2]], -3)[..., 1:])), 0),
    (case("permute", lambda m, y: m.next(y.permute(0, 3, 1, 2))), 0),
    (case("split", lambda m, y: m.next(torch.cat(y.split([1, 3], 1)[::-1], 1))), 0),
    (case("pool_with_indices", lambda m, y: functional.max_pool2d(y, 2, return_indices=True)), 0),
    (case("resize", lambda m, y: functional.interpolate(y, scale_factor=2.0)), 0),
    (
        case(
            "norm_pad_softmax",
            lambda m, y: m.next(functional.pad(m.norm(y), (1, 0, 2, 0)).softmax(1)),
        ),
        0,
    ),
    (case("shared_kernel", shared_kernel), 0),
    (case("computed_kernel", lambda m, y: functional.conv2d(y, m.plane.view(4, 4, 2, 2))), 0),
    (case("view_of_a_view", lambda m, y: y.view(4, 4, 16, 1).view(4, 4, 2, 8)), 0),
    (case("two_views", lambda m, y: (y.view(4, 64).sin(), y.view(16, 16).cos())), 1),
    (case("unknown_operator", lambda m, y: m.next(functional.layer_norm(y, (4,)))), 2),
    (case("tokens", lambda m, y: y.flatten(2).transpose(1, 2)), 0),
    (case("tokens_and_back", tokens_and_back), 0),
    (case("quantized_tokens", quantized_tokens), 0),
    (case("channel_shuffle", shuffle), 0),
    (case("dynamic", lambda m, y: y.flatten(1).sin(), DYNAMIC), 1),
    (case("dynamic_tokens", tokens_and_back, DYNAMIC), 0),
    (case("branches", branches), 3),
]


def stored(model, inputs, dynamic_shapes=None, free_boundary=False):
    options = {"free_boundary": free_boundary}
    edge = to_edge(torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes))
    plan = et_passkit.plan("arm", only=["core.remove_redundant_ops", NAME], options={NAME: options})
    program = plan.preprocess(edge.exported_program())
    assert plan.report.verdict == "verified"
    plan.preprocess(program)
    assert not any(record.changed for record in plan.report.passes[2:])
    assert all(RULES.key in node.meta for node in Program(program).nodes() if is_tensor(node))
    assert_stored_run_agrees(model, program, inputs, free_boundary)
    return program


def assert_stored_run_agrees(model, program, inputs, free_boundary=False):
    expected = model(*inputs)
    expected = list(expected) if isinstance(expected, tuple) else [expected]
    actual = run_stored(program, inputs, RULES, free_boundary)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("case", "transposes"), CASES, ids=str)
def test_hard_graphs_are_right_with_no_needless_transpose(case, transposes):
    program = stored(*case.build(), case.dynamic_shapes, free_boundary=True)
    assert RULES.traffic(program).transposes == transposes
    inputs, outputs = RULES.boundary(stored(*case.build(), case.dynamic_shapes))
    assert all(order == tuple(range(len(order))) for order in inputs + outputs)


@pytest.mark.parametrize("name", zoo.QUICK)
def test_the_zoo_runs_as_stored(name):
    model, inputs = zoo.build(*zoo.QUICK[name])
    edge = to_edge(torch.export.export(model, inputs)).exported_program()
    program = et_passkit.plan("arm", verify=False).preprocess(edge)
    assert_stored_run_agrees(model, program, inputs)


def test_the_interpreter_notices_each_missing_transpose():
    model, inputs = CASES[0][0].build()
    for missing in range(4):
        program = stored(model, inputs)
        transposes = [node for node in program.graph.nodes if "storage_transpose" in node.meta]
        assert len(transposes) == 4
        transposes[missing].replace_all_uses_with(operand(transposes[missing]))
        with pytest.raises((AssertionError, et_passkit.PasskitError)):
            assert_stored_run_agrees(model, program, inputs)


def test_program_scope_only_annotates():
    outcome = assert_pass(
        NAME,
        *case("", lambda m, y: functional.conv2d(y.relu(), m.kernel, groups=4).flatten(1)).build(),
    )
    plain, depthwise = outcome.find("convolution")
    assert not outcome.record.added
    assert [RULES.order(node) for node in (plain, plain.args[1], depthwise.args[0])] == [
        CHANNELS_LAST
    ] * 3
    assert RULES.order(depthwise.args[1]) == (2, 3, 0, 1)
    assert RULES.order(outcome.find("view")[0]) == (0, 1)
    assert RULES.stored_shape(depthwise.args[1]) == (3, 3, 4, 1)
    assert [RULES.stored_axis(plain, axis) for axis in (1, -1)] == [3, 2]


def test_a_reshape_of_the_image_plane_needs_nothing():
    reshape = Case("", lambda m, x: x.view(1, 2, 12, 1), (1, 2, 3, 4))
    assert RULES.traffic(stored(*reshape.build())).transposes == 0


def test_a_free_boundary_is_reported():
    program = stored(*case("", lambda m, y: y.relu()).build(), free_boundary=True)
    assert RULES.boundary(program) == ([CHANNELS_LAST], [CHANNELS_LAST])


def test_a_channels_last_boundary_is_kept():
    model, (x,) = case("", lambda m, y: functional.layer_norm(y, (4,)) + y).build()
    program = stored(model, (x.contiguous(memory_format=torch.channels_last),))
    assert RULES.boundary(program)[0] == [CHANNELS_LAST]


def test_unused_and_integer_inputs():
    class Masked(nn.Module):
        def forward(self, x, counts, unused):
            return functional.avg_pool2d(x * counts, 2)

    inputs = (torch.randn(2, 4, 4, 4), torch.randint(3, (2, 4, 4, 4)), torch.randn(2, 4, 4, 4))
    assert RULES.boundary(stored(Masked(), inputs))[0] == [PLANAR] * 3


def test_in_an_int8_graph_transposes_sit_inside_quantization():
    model, inputs = case(
        "", lambda m, y: functional.conv2d(y.relu(), m.kernel, groups=4).flatten(1)
    ).build()
    edge = int8_edge(model, inputs)
    program = et_passkit.plan("arm").preprocess(edge.exported_program())
    transposes = [node for node in program.graph.nodes if "storage_transpose" in node.meta]
    assert len(transposes) == 2
    for node in transposes:
        before, after = operand(node), only_user(node)
        assert (op_name(before), op_name(after)) == ("dequantize", "quantize")
        assert before.args[1:] == after.args[1:]
    weight = Program(program).find({"convolution"})[1].args[1]
    assert op_name(weight) == "dequantize"
    assert RULES.order(weight) == RULES.order(operand(weight)) == (2, 3, 0, 1)
    assert_stored_run_agrees(edge.exported_program().module(), program, inputs)


def int8_edge(model, inputs):
    quantizer = EthosU(et_passkit.Context("arm", "ethos-u55-128")).quantizer()
    return lower_on_example(model, inputs, "core", quantizer=quantizer)


def test_channels_last_io_runs_on_the_runtime():
    model, (x,) = case("", lambda m, y: y.reshape(4, 2, 8, 4).sin()).build()
    plan = et_passkit.plan("arm", enable=["arm.channels_last_io"])
    edge = plan.transform(to_edge(torch.export.export(model, (x,))))
    assert RULES.boundary(edge.exported_program()) == ([CHANNELS_LAST], [CHANNELS_LAST])
    assert_same_meaning(model, edge, (x.contiguous(memory_format=torch.channels_last),))
    plan.transform(edge)
    assert not any(record.changed for record in plan.report.passes[-2:])


@pytest.mark.main_version
def test_ethos_u_ignores_tosa_dim_order_and_rewards_channels_last_io():
    def cost(*only):
        model, inputs = zoo.build(*zoo.QUICK["squeeze_excite"])
        return et_passkit.measure(model, inputs, "arm:ethos-u85-256", quantizer="int8", only=only)[
            1
        ]

    stock, channels_last = cost(), cost("arm.channels_last_io")
    assert cost(NAME) == stock
    assert (channels_last.delegates, channels_last.cpu_operators) == (1, 0)
    assert channels_last.estimate < 0.9 * stock.estimate
