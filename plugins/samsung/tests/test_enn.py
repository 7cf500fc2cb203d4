"""Samsung's real quantizer and preprocess passes. No ENN compiler is involved."""

import copy
import sys
from unittest import mock

import executorch
import pytest
import torch
import torchvision
from executorch.backends.samsung.quantizer.quantizer import EnnQuantizer
from executorch.exir import EdgeCompileConfig, to_edge
from torch import nn
from torch.nn import functional
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import et_passkit
from benchmarks.zoo import build
from et_passkit.engine import Program, op_name, operand
from et_passkit.testing import Case, trained
from support import lower_on_example

PARTS = {
    "conv": lambda: nn.Conv2d(3, 4, 3),
    "norm": lambda: trained(nn.BatchNorm2d(4)),
    "up": lambda: nn.ConvTranspose2d(4, 4, 2, 2, groups=2),
    "linear": lambda: nn.Linear(8, 4),
}
CONFIG = EdgeCompileConfig(_skip_dim_order=True, preserve_ops=[torch.ops.aten.linear.default])
PRECISIONS = pytest.mark.parametrize("int8", [False, True], ids=["float", "int8"])
ACTIVATIONS = ("relu", "hardtanh", "clamp")
NATIVE = "executorch.backends.samsung.python"


def build_case(forward):
    return Case("", forward, parts=PARTS).build()


def edge_program(model, inputs, plan, int8):
    """Samsung's flow up to the partitioner, with the passes of a plan."""
    program = plan.pre_quant(torch.export.export(model, inputs))
    if int8:
        observed = prepare_pt2e(program.module(check_guards=False), EnnQuantizer())
        observed(*inputs)
        program = torch.export.export(convert_pt2e(observed, fold_quantize=False), inputs)
    return plan.transform(to_edge(program, compile_config=CONFIG)).exported_program()


def preprocessed(program):
    from executorch.backends.samsung._passes.enn_pass_manager import EnnPassManager

    return Program(EnnPassManager().transform_for_preprocess_pass(copy.deepcopy(program)))


def fused(program):
    return [conv.meta.get("activation") for conv in program.find({"convolution"})]


def sqnr_db(expected, actual):
    return 10 * torch.log10(expected.square().sum() / (expected - actual).square().sum())


def conv_norm_activations(model, inputs):
    exported = Program(torch.export.export(model, inputs))
    return sum(op_name(operand(node)) == "batch_norm" for node in exported.find(ACTIVATIONS))


@pytest.mark.main_version
@PRECISIONS
@pytest.mark.parametrize(
    ("make", "kind"),
    [(torchvision.models.mobilenet_v2, "RELU6"), (torchvision.models.resnet18, "RELU")],
    ids=["mobilenet_v2", "resnet18"],
)
def test_every_activation_behind_a_batch_norm_is_fused(make, kind, int8):
    model, inputs = build(lambda: make(num_classes=10), (1, 3, 64, 64))
    plan = et_passkit.plan("samsung")
    program = edge_program(model, inputs, plan, int8)
    result = preprocessed(program)
    assert fused(result).count(kind) == conv_norm_activations(model, inputs) > 0
    assert not result.find({"batch_norm"})
    if int8:  # The backend has removed them too, and so its graph cannot be run.
        assert all(op_name(operand(node)) == "add" for node in result.find(ACTIVATIONS))
    else:
        assert sqnr_db(model(*inputs), program.module()(*inputs)) > 70
    verdicts = {record.verdict.status for record in plan.report.passes if record.changed}
    assert verdicts and "unchecked" not in verdicts


@PRECISIONS
def test_the_quantizer_leaves_clamps_fusable(int8):
    model, inputs = build_case(lambda m, x: m.norm(m.conv(x)).clamp(0, 6) + m.conv(-x).clamp(min=0))
    plan = et_passkit.plan("samsung")
    program = edge_program(model, inputs, plan, int8)
    assert sqnr_db(model(*inputs), program.module()(*inputs)) > 30
    delegate = Program(plan.preprocess(program))
    assert fused(delegate) == ["RELU6", "RELU"] and not delegate.find(ACTIVATIONS)


def test_a_grouped_transposed_convolution_is_folded_and_fused():
    model, inputs = build_case(lambda m, x: m.norm(m.up(m.conv(x))).relu())
    program = edge_program(model, inputs, et_passkit.plan("samsung"), int8=False)
    assert fused(Program(program)) == [None, "RELU"]
    torch.testing.assert_close(program.module()(*inputs), model(*inputs))


@pytest.mark.main_version
@pytest.mark.parametrize(("limits", "int8"), [((-1.0, 1.0), False), ((0.0, 4.0), True)])
def test_other_hardtanh_bounds_no_longer_crash_the_backend(limits, int8):
    model, inputs = build_case(lambda m, x: functional.hardtanh(m.conv(x), *limits))
    with pytest.raises(Exception, match="FuseActivationPass"):
        preprocessed(edge_program(model, inputs, et_passkit.plan("samsung", only=[]), int8))
    result = preprocessed(edge_program(model, inputs, et_passkit.plan("samsung"), int8))
    assert fused(result) == [None] and result.find({"clamp"})[0].args[1:] == limits


@pytest.fixture
def built_operators(monkeypatch, tmp_path):
    """Stand in for the native module, and list what Samsung's real builders hand to it."""
    (tmp_path / "backends/samsung/python").mkdir(parents=True)
    (tmp_path / "backends/samsung/python/PyEnnWrapperAdaptor.so").touch()
    folders = [*executorch.__path__, str(tmp_path)]
    monkeypatch.setattr(executorch.__spec__, "submodule_search_locations", folders)
    native = mock.MagicMock(__path__=[])
    wrapper, graph = native.PyEnnWrapperAdaptor, native.PyGraphWrapperAdaptor
    wrapper.EnnWrapper().IsNodeSupportedByBackend.return_value = False
    wrapper.EnnWrapper().Compile.return_value = memoryview(b"not compiled")
    monkeypatch.setattr("executorch.backends.samsung.python", native, raising=False)
    monkeypatch.setitem(sys.modules, NATIVE, native)
    monkeypatch.setitem(sys.modules, f"{NATIVE}.PyEnnWrapperAdaptor", wrapper)
    monkeypatch.setitem(sys.modules, f"{NATIVE}.PyGraphWrapperAdaptor", graph)
    from executorch.backends.samsung import enn_preprocess
    from executorch.backends.samsung.serialization import enn_graph_schema

    operators = []

    class Recording(enn_graph_schema.EnnGraph):
        def define_op(self, name, kind, inputs, outputs, params=None):
            operators.append("+".join(filter(None, [kind, (params or {}).get("activation")])))

    monkeypatch.setattr(enn_preprocess, "EnnGraph", Recording)
    return operators


@pytest.mark.main_version
def test_lower_drives_the_vendors_partitioner_and_builders(built_operators):
    model, inputs = build_case(lambda m, x: m.norm(m.conv(x)).clamp(0, 6))
    _, cost = et_passkit.measure(model, inputs, "samsung:e9955", quantizer="int8")
    assert (cost.delegates, cost.cpu_operators) == (1, 0)
    assert built_operators == ["QUANTIZE", "CONV2D+RELU6", "DEQUANTIZE"]
    with pytest.raises(et_passkit.PasskitError, match="samsung:e9955"):
        et_passkit.lower(model, inputs, "samsung")


@pytest.mark.main_version
def test_a_linear_layer_keeps_its_relu_in_int8(built_operators):
    model, inputs = build_case(lambda m, x: m.linear(x).relu())
    lower_on_example(model, inputs, "samsung:e9955", quantizer="int8", only=[])
    assert built_operators == ["QUANTIZE", "FC", "DEQUANTIZE"]
    built_operators.clear()
    lower_on_example(model, inputs, "samsung:e9955", quantizer="int8")
    assert built_operators == ["QUANTIZE", "FC", "CLIP", "DEQUANTIZE"]


def test_without_the_native_module_lower_says_so(monkeypatch):
    monkeypatch.setattr(executorch.__spec__, "submodule_search_locations", [])
    with pytest.raises(et_passkit.PasskitError, match=r"PyEnnWrapperAdaptor.*plan\('samsung'\)"):
        et_passkit.lower(*build_case(lambda m, x: m.conv(x)), "samsung:e9955")
