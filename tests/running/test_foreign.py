"""ExecuTorch's own passes, shipped as they are."""

import functools

import pytest
import torch
from executorch.backends.transforms.fuse_batch_norm_with_conv import FuseBatchNormWithConvPass
from executorch.exir import to_edge
from executorch.exir.pass_base import ExportPass
from executorch.exir.pass_manager import PassManager
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation

import et_passkit
from et_passkit import PassError, PasskitError, PassSpec, Report, VerificationError
from et_passkit.engine import Program
from et_passkit.testing import Case, assert_pass, plan_of
from support import SMALL, edge_of, export, operators, snapshot

FUSE = "executorch.backends.transforms.fuse_batch_norm_with_conv:FuseBatchNormWithConvPass"
ARM, QNN = "executorch.backends.arm._passes", "executorch.backends.qualcomm._passes"
IN_TOSA = {"context": "et_passkit_arm.dialect:lowering_context"}


@pytest.mark.parametrize(
    "factory",
    [
        FUSE,
        lambda program: FuseBatchNormWithConvPass(program),
        functools.partial(FuseBatchNormWithConvPass),
    ],
    ids=["class", "function", "partial"],
)
@pytest.mark.parametrize("scope", ["program", "delegate"])
def test_a_factory_gets_the_program_and_new_attributes_become_weights(factory, scope):
    outcome = assert_pass(PassSpec("acme.fuse", factory), *SMALL.build(), scope=scope)
    assert not outcome.find("batch_norm")
    assert not outcome.program.graph.find_nodes(op="get_attr")


def test_the_program_that_a_factory_gets_is_private():
    def vandal(exported_program):
        for tensor in exported_program.state_dict.values():
            tensor.data.zero_()
        return ExportPass()

    edge = edge_of(SMALL)
    before = snapshot(edge.exported_program())
    with pytest.raises(VerificationError):
        plan_of(PassSpec("acme.a", vandal)).transform(edge)
    assert snapshot(edge.exported_program()) == before


def test_a_captured_module_has_no_program_to_give():
    with pytest.raises(PassError, match="give pre_quant the program"):
        plan_of(PassSpec("acme.fuse", FUSE), stage="pre_quant").pre_quant(export(SMALL).module())


def atan(bound):
    return PassSpec("acme.atan", f"{ARM}:DecomposeAtanPass", approximates=bound)


def test_arms_atan_is_within_five_percent_and_not_within_a_millionth():
    edge, made = edge_of(Case("", lambda m, x: x.atan())), plan_of(atan(0.05))
    made.transform(edge)
    assert made.report.verdict == "verified"
    with pytest.raises(VerificationError):
        plan_of(atan(1e-6)).transform(edge)


@pytest.mark.parametrize(
    "forward",
    [lambda m, x: x * 2.0, lambda m, x: x * 2.0 + 1000, lambda m, x: (x * 2.0).floor()],
    ids=["alone", "diluted", "amplified"],
)
def test_a_stated_error_is_enforced_where_it_is_made(forward):
    def three_percent_more(module):
        Program(module).find({"mul"})[0].update_arg(1, 2.06)

    def run(bound):
        spec = PassSpec("acme.a", lambda: three_percent_more, approximates=bound)
        plan_of(spec, stage="pre_quant").pre_quant(export(Case("", forward)))

    run(0.035)
    with pytest.raises(VerificationError):
        run(0.025)


def test_the_report_shows_a_stated_error():
    made = plan_of(atan(0.05))
    made.transform(edge_of(Case("", lambda m, x: x.atan())))
    assert Report.from_json(made.report.to_json()).passes[0].approximates == 0.05
    assert "approximates to 0.05" in str(made.report)
    assert "approximates to 0.05" in made.report.to_html()


def test_the_kit_allows_a_stated_error():
    assert not assert_pass(atan(0.05), *Case("", lambda m, x: x.atan()).build()).find("atan")


@pytest.mark.parametrize("bound", [-0.1, 5, "5%", float("nan")])
def test_a_stated_error_is_a_fraction(bound):
    with pytest.raises(PasskitError, match=r"0\.05 for 5%"):
        atan(bound)


def quantized_edge(quantizer):
    model, inputs = Case("", lambda m, x: m.conv(x).relu() + 1, parts=SMALL.parts).build()
    observed = prepare_pt2e(
        torch.export.export(model, inputs).module(check_guards=False), quantizer
    )
    observed(*inputs)
    return to_edge(torch.export.export(convert_pt2e(observed), inputs)).exported_program()


def arm_fold(**fields):
    from executorch.backends.arm._passes import FoldAndAnnotateQParamsPass

    def build(exported_program):
        return FoldAndAnnotateQParamsPass(exported_program)

    return PassSpec("acme.fold", build, **IN_TOSA, **fields)


@pytest.mark.main_version
def test_arms_fold_of_quantization_is_checked_through_its_kernel():
    from et_passkit_arm.toolchain.ethos_u import EthosU

    program = quantized_edge(EthosU(et_passkit.Context("arm", "ethos-u55-128")).quantizer())
    made = plan_of(arm_fold(kernel="et_passkit_arm.dialect:kernel"))
    assert operators(made.preprocess(program)).count("quantize") == 1
    assert made.report.verdict == "verified"

    def doubles_a_scale(module):
        (conv,) = Program(module).find({"convolution"})
        qparams = conv.meta["input_qparams"]
        qparams[0] = qparams[0]._replace(scale=2 * qparams[0].scale)

    wrong = PassSpec("acme.then", lambda: doubles_a_scale)
    with pytest.raises(VerificationError, match=r"acme\.then"):
        plan_of(arm_fold(kernel="et_passkit_arm.dialect:kernel"), wrong).preprocess(program)
    with pytest.raises(VerificationError, match=r"PassSpec\(kernel="):
        plan_of(arm_fold()).preprocess(program)


@pytest.mark.main_version
def test_qualcomms_fold_of_quantization_is_checked_through_its_kernel():
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer

    program, kernel = quantized_edge(QnnQuantizer()), "et_passkit_qualcomm.dialect:kernel"
    annotate = PassSpec("acme.annotate", f"{QNN}:AnnotateQuantAttrs", kernel=kernel)
    fold = PassSpec("acme.fold", f"{QNN}:FoldQDQ", kernel=kernel)
    made = plan_of(annotate, fold)
    assert "quantize" not in operators(made.preprocess(program))
    assert [record.verdict.status for record in made.report.passes] == ["verified"] * 2
    with pytest.raises(VerificationError):  # Without the annotations, the rounding is lost.
        plan_of(fold).preprocess(program)


@pytest.mark.main_version
def test_a_pass_runs_inside_its_context():
    factory = f"{ARM}:ReplaceScalarWithTensorByProfilePass"
    edge = edge_of(Case("", lambda m, x: torch.where(x > 0.5, x, -x)))
    with pytest.raises(PassError, match="TosaLoweringContext"):
        plan_of(PassSpec("acme.a", factory)).transform(edge)
    made = plan_of(PassSpec("acme.a", factory, **IN_TOSA))
    made.transform(edge)
    assert made.report.verdict == "verified"


def test_other_strides_before_to_edge_raise_no_alarm():
    def drops_the_copy(module):
        for node in Program(module).find({"clone"}):
            node.replace_all_uses_with(node.args[0])

    made = plan_of(PassSpec("acme.a", lambda: drops_the_copy), stage="pre_quant")
    made.pre_quant(export(Case("", lambda m, x: x.sin().transpose(1, 3).contiguous())))
    assert made.report.verdict == "verified"


def test_an_error_shows_its_root_cause():
    class Broken(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            raise KeyError("no such tile size")

    with pytest.raises(PassError, match=r"failed: KeyError: no such tile size \(raised as"):
        plan_of(PassSpec("acme.a", lambda: PassManager([Broken()]))).transform(edge_of(SMALL))


@pytest.mark.parametrize("key", ["quantization_annotation", "custom", "delegation_tag"])
def test_a_change_to_a_directive_alone_is_kept(key):
    def tags(module):
        (relu,) = Program(module).find({"relu"})
        annotation = QuantizationAnnotation({relu.args[0]: None}, _annotated=True)
        relu.meta[key] = annotation if key == "quantization_annotation" else {"acme": 1}

    later = PassSpec("acme.z", "et_passkit.passes.remove_redundant_ops:RemoveRedundantOps")
    made = plan_of(PassSpec("acme.tags", lambda: tags), later, stage="pre_quant")
    (relu,) = Program(made.pre_quant(export(SMALL).module())).find({"relu"})
    assert relu.meta[key]
    assert [record.changed for record in made.report.passes] == [True, True]
    if key == "quantization_annotation":
        assert [*relu.meta[key].input_qspec_map] == [relu.args[0]]


def test_an_annotation_that_is_edited_in_place_stays_as_it_was_for_the_caller():
    module = torch.export.export(nn.ReLU(), (torch.ones(2),)).module()
    (relu,) = Program(module).find({"relu"})
    relu.meta["quantization_annotation"] = QuantizationAnnotation()

    def edits(module):
        Program(module).find({"relu"})[0].meta["quantization_annotation"]._annotated = True

    result = plan_of(PassSpec("acme.a", lambda: edits), stage="pre_quant").pre_quant(module)
    assert Program(result).find({"relu"})[0].meta["quantization_annotation"]._annotated
    assert not relu.meta["quantization_annotation"]._annotated
