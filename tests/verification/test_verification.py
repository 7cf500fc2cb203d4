import pytest
import torch
from executorch.backends.arm._passes import DecomposeSumPass
from executorch.backends.samsung._passes.fuse_activation import FuseActivationPass
from executorch.backends.vulkan._passes.remove_redundant_ops import RemoveRedundantOpsTransform
from executorch.exir import to_edge
from torch import nn
from torch.export import Dim
from torch.nn import functional

import et_passkit
from et_passkit import PassError, PasskitWarning, PassSpec, Verdict, VerificationError
from et_passkit.engine import Program, is_static, operand, shape
from et_passkit.testing import Case, fake_quantize, plan_of, trained
from et_passkit.toolchain.ranges import ranges_kept
from et_passkit.verification.interpreter import Eager
from support import (
    SMALL,
    channels_last_image,
    edge_of,
    export,
    operators,
    snapshot,
    snapshot_of_buffer,
    snapshot_of_input,
    swapping,
)

aten = torch.ops.aten
STATE = {"state": lambda: torch.zeros(4)}
BATCH = ({0: Dim("batch", min=1, max=6)},)


def dropping(anchor):
    return swapping(anchor, lambda node, edit: operand(node))


def scaling(anchor, factor):
    return swapping(
        anchor, lambda node, edit: edit.call(aten.mul.Scalar, edit.call_like(node), factor)
    )


def verdict(spec, case):
    made = plan_of(spec)
    made.transform(edge_of(case))
    return made.report.passes[0].verdict


def accumulate(m, x):
    m.state.add_(x.abs())
    return x.sin()


@pytest.mark.main_version
@pytest.mark.parametrize(
    ("wrong", "case", "error"),
    [
        (RemoveRedundantOpsTransform, Case("input", snapshot_of_input, (4,)), VerificationError),
        (
            RemoveRedundantOpsTransform,
            Case("buffer", snapshot_of_buffer, (4,), parts=STATE),
            VerificationError,
        ),
        (
            RemoveRedundantOpsTransform,
            Case("view", lambda m, x: x.contiguous().view(2, -1).sin(), channels_last_image),
            VerificationError,
        ),
        (
            DecomposeSumPass,
            Case("int", lambda m, x: x.sum(), lambda: torch.tensor(7, dtype=torch.int32)),
            VerificationError,
        ),
        (
            DecomposeSumPass,
            Case("dynamic", lambda m, x: x.sum(1) + 1, (2, 3, 4), dynamic_shapes=BATCH),
            VerificationError,
        ),
        (
            FuseActivationPass,
            Case(
                "bounds", lambda m, x: functional.hardtanh(m.conv(x), 0.0, 4.0), parts=SMALL.parts
            ),
            PassError,
        ),
        (
            FuseActivationPass,
            Case("defaults", lambda m, x: functional.hardtanh(m.conv(x)), parts=SMALL.parts),
            PassError,
        ),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_stock_passes_are_caught_outside_their_pipelines(wrong, case, error):
    with pytest.raises(error, match=r"stock\.wrong"):
        plan_of(PassSpec("stock.wrong", wrong)).transform(edge_of(case))


def small_example():
    return torch.rand(64)


@pytest.mark.parametrize(
    ("spec", "case", "message"),
    [
        (
            scaling("sin", 1.001),
            Case("slightly_off", lambda m, x: x.sin().cos()),
            "output 0 differs by up to",
        ),
        (
            dropping("hardtanh"),
            Case("saturation", lambda m, x: functional.relu6(x).sin(), small_example),
            "on large inputs",
        ),
        (
            dropping("add"),
            Case("epsilon", lambda m, x: (x * x + 1e-7).rsqrt(), lambda: 1 + small_example()),
            "differs",
        ),
        (
            dropping("to"),
            Case("dtype", lambda m, x: x.sin().double()),
            "has dtype torch.float32 instead of torch.float64",
        ),
        (
            dropping("to"),
            Case("order", lambda m, x: x.sin().to(memory_format=torch.channels_last)),
            "has dim order",
        ),
        (
            dropping("unsqueeze"),
            Case("shape", lambda m, x: x.sin()[None]),
            r"has shape \[2, 3, 8, 8\]",
        ),
        (
            dropping("clone"),
            Case("alias", lambda m, x: x.clone()),
            "now shares memory with input 0",
        ),
        (dropping("abs"), Case("state", accumulate, (4,), parts=STATE), "buffer state differs"),
        (
            swapping("add", lambda node, edit: operand(node, 1)),
            Case("second_call", accumulate, (4,), parts=STATE),
            "buffer state in call 2",
        ),
        (
            dropping("sin"),
            Case("input", lambda m, x: (x.cos(), x.sin_())[0], (4,)),
            "input 0 differs",
        ),
        (
            dropping("flip"),
            Case("exact", lambda m, x: (x * 1e-6 + 1).flip(0), small_example),
            r"allowed 0\)",
        ),
        (
            swapping("slice", lambda node, edit: edit.call_like(node, end=4)),
            Case(
                "second_size",
                lambda m, x: x[1:].sin(),
                (4, 3),
                dynamic_shapes=({0: Dim.AUTO(min=3, max=6)},),
            ),
            "on inputs with s",
        ),
        (
            swapping(
                "sin", lambda node, edit: edit.call(aten.add.Scalar, edit.call_like(node), 0.25)
            ),
            Case("two_steps", lambda m, x: fake_quantize(x.sin())),
            r"differs by up to 0\.3 ",
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, Case) else "",
)
def test_each_kind_of_wrong_pass_is_caught(spec, case, message):
    with pytest.raises(VerificationError, match=message):
        verdict(spec, case)


def test_a_pass_that_fixes_a_dynamic_size_is_caught_and_fixes_nothing():
    def hard_coded(node, edit):
        return edit.reshape(operand(node), [int(size) for size in node.meta["val"].shape])

    edge = edge_of(Case("", lambda m, x: x.flatten(1).sin(), dynamic_shapes=BATCH))
    with pytest.raises(VerificationError, match="on inputs with s"):
        plan_of(swapping("view", hard_coded)).transform(edge)
    (x,) = edge.exported_program().graph.find_nodes(op="placeholder")
    assert not is_static(x.meta["val"].shape[0])


def test_a_stale_meta_val_is_caught():
    def widen(node, edit):
        new = edit.call_like(node)
        new.meta["val"] = new.meta["val"][:1]
        return new

    with pytest.raises(VerificationError, match=r'meta\["val"\] says torch.float32\[1, 3'):
        verdict(swapping("sin", widen), Case("", lambda m, x: x.sin().cos()))


def test_an_operator_outside_core_aten_must_be_declared():
    def build(node, edit):
        return edit.call(
            aten.hardswish.default, edit.call(aten.full_like.default, operand(node), 5.0)
        )

    case = Case("", lambda m, x: torch.full_like(x, 5.0) * x)
    with pytest.raises(VerificationError, match="emits"):
        verdict(swapping("full_like", build), case)
    assert (
        verdict(swapping("full_like", build, emits=["aten.hardswish.default"]), case).status
        == "verified"
    )


def test_the_error_names_the_first_wrong_node_and_the_program_is_intact():
    edge = edge_of(SMALL)
    before = snapshot(edge.exported_program())
    wrong = swapping("relu", lambda node, edit: edit.call(aten.tanh.default, operand(node)))
    with pytest.raises(
        VerificationError,
        match=r"first node that differs is \w*tanh\w* \(tanh at \w+\.py:\d+\) by up to",
    ) as raised:
        plan_of(wrong).transform(edge)
    assert (raised.value.pass_name, raised.value.node) == ("acme.swap", "aten_tanh_default")
    assert snapshot(edge.exported_program()) == before


def test_a_failed_pass_can_be_rolled_back():
    later = PassSpec("acme.then", "et_passkit_arm.passes.edge.sum_keepdim:SumKeepdim")
    made = plan_of(dropping("relu"), later, on_failure="rollback")
    with pytest.warns(PasskitWarning, match=r"acme\.swap.*rolled back"):
        result = made.transform(edge_of(SMALL))
    assert {"relu", "squeeze"} <= set(operators(result.exported_program()))
    assert [record.verdict.status for record in made.report.passes] == ["rolled back", "verified"]


def test_a_delegate_pass_is_checked_through_its_meaning():
    def fuse(node, edit):
        edit.annotate(operand(node), "floor", 0)
        return operand(node)

    def meaning(shift):
        return lambda node, operands, value: (
            value.clamp(min=shift) if "floor" in node.meta else value
        )

    program = edge_of(Case("", lambda m, x: x.sin().relu())).exported_program()
    plan_of(swapping("relu", fuse, meaning=meaning(0))).preprocess(program)
    for stated in (None, meaning(0.5)):
        with pytest.raises(VerificationError):
            plan_of(swapping("relu", fuse, meaning=stated)).preprocess(program)


@pytest.mark.parametrize(
    "case",
    [
        Case("random", lambda m, x: (x.sin() + torch.rand(8)).clone().cos()),
        Case(
            "indices",
            lambda m, x: m.table(x).clone().sin(),
            lambda: torch.tensor([0, 4, 2]),
            parts={"table": lambda: nn.Embedding(5, 3)},
        ),
        Case("logarithm", lambda m, x: x.log().clone().cos(), small_example),
        Case(
            "loop", lambda m, x: torch._higher_order_ops.map(lambda row: row.sin().clone().cos(), x)
        ),
    ],
    ids=str,
)
def test_awkward_programs_are_verified_on_every_sample(case):
    made = et_passkit.plan("core")
    made.transform(edge_of(case))
    assert made.report.passes[0].verdict.detail == "exact on 4 inputs"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_raises_no_alarm_even_before_a_step_function(dtype):
    def layers():
        pairs = ((nn.Conv2d(8, 8, 3, padding=1), trained(nn.BatchNorm2d(8))) for _ in range(6))
        return nn.Sequential(*(layer for pair in pairs for layer in pair)).to(dtype)

    def forward(m, x):
        y = m.layers(x)
        return y.argmax(1), (y * 50).floor(), (y - y.mean()).sum()

    made = et_passkit.plan("xnnpack")
    made.pre_quant(
        export(
            Case("", forward, lambda: torch.randn(2, 8, 16, 16).to(dtype), parts={"layers": layers})
        )
    )
    assert made.report.verdict == "verified"


def test_an_operator_without_a_kernel_leaves_the_pass_unchecked():
    library = torch.library.Library("passkit_test", "FRAGMENT")
    library.define("opaque(Tensor x) -> Tensor")
    library.impl("opaque", torch.empty_like, "Meta")
    found = verdict(dropping("sin"), Case("", lambda m, x: torch.ops.passkit_test.opaque(x.sin())))
    assert found.status == "unchecked"
    assert "opaque" in found.detail


def test_fake_weights_leave_the_pass_unchecked():
    with torch.device("meta"):
        exported = torch.export.export(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), (torch.ones(2),))
    made = plan_of(dropping("relu"), stage="pre_quant")
    made.pre_quant(exported)
    assert made.report.passes[0].verdict == Verdict("unchecked", "the weight 0.weight is fake")


def test_without_verification_nothing_is_called_verified():
    made = plan_of(dropping("relu"), verify=False)
    made.transform(edge_of(SMALL))
    assert made.report.verdict == "unchecked"


def test_the_inputs_of_the_caller_are_used():
    case = Case("", lambda m, x: torch.where(x.sum() == 12345, 0, x).sin(), (4,))
    wrong = swapping("where", lambda node, edit: operand(node, 2))
    edge = to_edge(export(case))
    plan_of(wrong).transform(edge)
    with pytest.raises(VerificationError):
        plan_of(wrong).transform(edge, (torch.tensor([12000.0, 300, 40, 5]),))


def test_checking_a_graph_with_a_split_leaves_its_batch_dynamic():
    model = Case("", lambda m, x: torch.mul(*(x**3).chunk(2, 1)), (2, 4))
    exported = torch.export.export(*model.build(), dynamic_shapes=BATCH)
    with ranges_kept(exported):
        program = to_edge(exported).exported_program()
    plan = et_passkit.plan("xnnpack", only=["xnnpack.expand_powers"])
    plan.edge_passes()[0](program)
    assert "verified" in [record.verdict.status for record in plan.report.passes if record.changed]
    assert not is_static(*shape(Program(program).user_inputs()[0]))


def test_where_inputs_of_both_signs_give_only_nan_positive_ones_are_tried():
    model = Case("", lambda m, x: x.clone().sqrt().sum(), (64,))
    plan = et_passkit.plan("core")
    plan.pre_quant(export(model))
    assert [record.verdict.status for record in plan.report.passes if record.changed] == [
        "verified"
    ]


def test_writes_to_a_repeated_index_do_not_race():
    slots, rows = torch.arange(2048) % 4, torch.randn(2048, 256)
    model = Case("", lambda m, x: torch.zeros(4, 256).index_put((slots,), x), rows.shape)
    run, threads = Eager(Program(export(model))), torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        assert all(torch.equal(run([rows])[0], rows[-4:]) for _ in range(20))
    finally:
        torch.set_num_threads(threads)
