"""A plugin's passes inside the real backends' `preprocess`."""

import pytest
import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import et_passkit
from et_passkit import PasskitError, PasskitWarning, PassSpec, VerificationError
from et_passkit.api.plan import schedule_of
from et_passkit.engine import Program, Rewrite, operand, shape
from et_passkit.running.runner import Backend, Runner
from et_passkit.testing import Case, plan_of
from support import HTP, U55, export, lower_on_example, needs_qnn, operators, seeded

PLUGIN = """
import torch
from et_passkit.engine import Rewrite, operand
from et_passkit_arm.passes.tosa import nodes

class Swap(Rewrite):
    anchors = ("sigmoid",)
    def __init__(self, wrong):
        self.wrong = wrong
    def match(self, node, program):
        return None if "swapped" in node.meta else node
    def replace(self, node, edit):
        op = torch.ops.aten.tanh if self.wrong else torch.ops.aten.sigmoid
        edit.replace(node, new := edit.call(op.default, operand(node)))
        edit.annotate(new, "swapped", True)

class Rescale(Rewrite):
    anchors = ("tosa.RESCALE",)
    def match(self, node, program):
        return None if "swapped" in node.meta else node
    def replace(self, node, edit):
        new = nodes.call_again(edit, node, {2: [1.5 * scale for scale in node.args[2]]})
        edit.annotate(new, "swapped", True)
        edit.replace(node, new)

@hookimpl
def post_quant_passes(context):
    inside = {"scopes": ["delegate"], "options": {"wrong": False}}
    return [
        PassSpec("acme.swap", Swap, targets=["xnnpack", "arm", "qualcomm"], **inside),
        PassSpec("acme.rescale", Rescale, targets=["arm"], seam="TOSA", default=False),
    ]
"""
WRONG = {"options": {"acme.swap": {"wrong": True}}}
TARGETS = ["xnnpack", U55, pytest.param(HTP, marks=[needs_qnn, pytest.mark.main_version])]


@pytest.fixture
def model(install):
    install("acme", PLUGIN)
    net, (inputs,) = seeded(lambda: nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()), (4, 8), 1)
    return net, inputs


def lowered(model, target, **options):
    plan = et_passkit.plan(target, **options)
    lower_on_example(*model, plan, quantizer="int8" if target == U55 else None)
    return plan.report


def records(report, name="acme.swap"):
    return [(r.scope, r.verdict.status) for r in report.passes if r.name == name]


@pytest.mark.parametrize("target", TARGETS)
def test_a_pass_runs_in_the_real_backend_and_is_verified(model, target):
    report = lowered(model, target)
    assert records(report) == [("delegate", "verified")]
    assert report.accuracy.sqnr_db > 35
    with pytest.raises(VerificationError, match=r"acme\.swap of .* changed the program's meaning"):
        lowered(model, target, **WRONG)


@pytest.mark.parametrize("target", TARGETS)
def test_the_backend_compiles_what_the_pass_made(model, target):
    with pytest.raises(et_passkit.AccuracyError) as caught:
        lowered(model, target, verify=False, **WRONG)
    assert caught.value.sqnr_db < 10


def test_a_wrong_pass_is_rolled_back_and_leaves_a_reproducer(model, tmp_path):
    with pytest.warns(PasskitWarning, match="rolled back"):
        report = lowered(model, "xnnpack", on_failure="rollback", reproducers=tmp_path, **WRONG)
    assert report.accuracy.sqnr_db > 60
    with pytest.raises(VerificationError):
        et_passkit.replay(tmp_path / "acme.swap-1")


def test_a_wrong_pass_on_integer_codes_is_caught(model, tmp_path):
    with pytest.raises(VerificationError, match=r"acme\.rescale.*No reproducer") as caught:
        lowered(model, U55, enable=["acme.rescale"], reproducers=tmp_path)
    assert caught.value.reproducer is None


def test_the_seams_are_open_for_one_lowering_only(model):
    plan, program = et_passkit.plan("xnnpack"), torch.export.export(*model)
    with et_passkit.open_seams(plan):
        exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    assert records(plan.report) == [("delegate", "verified")]


def test_the_drop_in_opens_its_partitioners_seams(model):
    partitioner = et_passkit.WithPasses(XnnpackPartitioner())
    et_passkit.to_edge_transform_and_lower(torch.export.export(*model), partitioner=[partitioner])
    assert records(partitioner.passkit_plan.report) == [("delegate", "verified")]


@pytest.mark.parametrize(
    ("hook", "fields", "message"),
    [
        ("post_quant_passes", "seam='tossa'", "does not have. Did you mean 'tosa'.*edge, tosa"),
        ("pre_quant_passes", "seam='edge'", "lies after quantization"),
        ("post_quant_passes", "seam='edge', after=['arm.pad_in_window']", "backend's seam 'tosa'"),
        ("post_quant_passes", "seam='edge', before=['arm.sum_keepdim']", "cannot run before"),
        ("post_quant_passes", "scopes='delegate', before='arm.sum_keepdim'", "first seam"),
        ("post_quant_passes", "calibrated='float'", "Return it from pre_quant_passes"),
    ],
)
def test_a_misplaced_pass_is_told_where_it_can_go(offer, hook, fields, message):
    offer("acme", **{hook: f"PassSpec('acme.one', 'a:b', targets=['arm'], {fields})"})
    with pytest.raises(PasskitError, match=message):
        et_passkit.plan(U55)


def test_a_pass_for_delegates_keeps_its_annotations_to_itself(offer):
    fields = "targets=['arm'], scopes=['delegate']"
    specs = f"PassSpec('acme.one', 'a:b', {fields}), "
    offer("acme", post_quant_passes=f"{specs}PassSpec('acme.two', 'a:b', {fields}, meaning='a:c')")
    inside = schedule_of(et_passkit.plan(U55)).at_seam("edge")
    assert [step.name for step in inside.steps] == ["acme.one"]


class DoubleBySum(Rewrite):
    anchors = ("mul",)
    verb = "made a sum"

    def match(self, node, program):
        return node

    def replace(self, node, edit):
        edit.replace(node, edit.call(torch.ops.aten.add.Tensor, operand(node), operand(node)))


def weighed(cost):
    plan = plan_of(PassSpec("acme.double", DoubleBySum, tunable=True))
    program = Program(export(Case("two", lambda m, x: (x * 2, x[:1] * 2))))
    result = Runner(schedule_of(plan), program, None, Backend(cost=cost)).run(plan.steps)
    return operators(result.source), plan.report.passes[0]


def test_each_rewrite_is_kept_only_if_the_estimate_falls():
    def cost(program):
        return 100 + sum(5 if shape(n)[0] == 1 else -10 for n in Program(program).find({"add"}))

    found, record = weighed(cost)
    assert (found, record.rewrites) == (["add", "slice", "mul"], 1)
    assert "falls from 100 to 90" in record.verdict.detail
    assert [r.text for r in record.remarks] == [
        "not made a sum: the vendor's estimate would go from 90 to 95"
    ]


def test_a_change_that_the_vendor_cannot_compile_is_dropped():
    found, record = weighed(lambda program: 1 / len(Program(program).find({"mul"})))
    assert (found, record.changed) == (["mul", "slice", "mul"], False)
    assert "the vendor's compiler fails" in record.remarks[0].text
