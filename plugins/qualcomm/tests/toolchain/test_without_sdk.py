"""What works, and what is said, where there is no QNN SDK."""

import pytest
import torch
from executorch.exir import to_edge
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import et_passkit
from benchmarks.handwritten import HANDWRITTEN
from benchmarks.zoo import build
from et_passkit import Context
from et_passkit.engine import Program
from et_passkit_qualcomm import declare_target
from support import lower_on_example

BACKEND = "executorch.backends.qualcomm"


def needs_backend(module):
    pytest.importorskip(f"{BACKEND}.python.PyQnnManagerAdaptor", reason="no QNN backend here")
    return pytest.importorskip(f"{BACKEND}.{module}")


def quantized_sqnr_db(name, plan):
    quantizer = needs_backend("quantizer.quantizer").QnnQuantizer()
    model, inputs = build(*HANDWRITTEN[name])
    module = torch.export.export(model, inputs).module(check_guards=False)
    observed = prepare_pt2e(plan.pre_quant(module), quantizer)
    observed(*inputs)
    expected = model(*inputs)
    error = expected - convert_pt2e(observed)(*inputs)
    return 10 * torch.log10(expected.square().sum() / error.square().sum())


@pytest.mark.parametrize(
    "name", ["block_first_space_to_depth", "block_first_without_conv", "fourth_power_norm"]
)
def test_the_real_quantizer_no_longer_misreads(name, monkeypatch):
    monkeypatch.setenv("QNN_SDK_ROOT", "")
    assert quantized_sqnr_db(name, et_passkit.plan("qualcomm", only=[])) < 10
    assert quantized_sqnr_db(name, et_passkit.plan("qualcomm")) > 30


def test_a_graph_whose_quantization_is_folded_is_left_alone():
    edge = to_edge(torch.export.export(*build(*HANDWRITTEN["depth_to_space"])))
    for node in Program(edge.exported_program()).find({"view", "permute"}):
        node.meta["quant_attrs"] = {"scale": 0.1}
    plan = et_passkit.plan("qualcomm")
    assert not Program(plan.transform(edge).exported_program()).find({"pixel_shuffle"})
    remarks = [str(remark) for record in plan.report.passes for remark in record.remarks]
    assert any("already folded" in remark for remark in remarks)


@pytest.mark.parametrize("root", [None, "", "empty folder"])
def test_lower_says_how_to_get_an_sdk_and_starts_no_download(root, monkeypatch, tmp_path):
    setup = needs_backend("utils.qnn_sdk_setup")
    downloads = []
    monkeypatch.setattr(setup, "_sdk_ready", False)
    monkeypatch.setattr(setup, "_install_qnn_sdk", lambda: downloads.append(True))
    monkeypatch.delenv("QNN_SDK_ROOT")
    if root is not None:
        monkeypatch.setenv("QNN_SDK_ROOT", root and str(tmp_path))

    model, inputs = build(*HANDWRITTEN["erf_gelu"])
    with pytest.raises(et_passkit.PasskitError, match=r"Set QNN_SDK_ROOT.*onnxruntime-qnn"):
        lower_on_example(model, inputs, "qualcomm:sm8650", quantizer="int8")
    plan = et_passkit.plan("qualcomm:sm8650")
    edge = plan.transform(to_edge(plan.pre_quant(torch.export.export(model, inputs))))
    assert Program(edge.exported_program()).find({"gelu"})
    assert not downloads


@pytest.mark.main_version
def test_the_chips_are_those_of_the_backend():
    chips = {
        soc.name.lower() for soc in needs_backend("serialization.qc_schema").QcomChipset if soc
    }
    assert set(declare_target(Context("qualcomm")).chips) == chips


def test_a_chip_that_this_executorch_lacks_gets_the_list():
    from et_passkit_qualcomm.toolchain.htp import Htp

    with pytest.raises(et_passkit.PasskitError, match=r"does not know the chip sm9999.*sm8650"):
        Htp(et_passkit.Context("qualcomm", "sm9999")).partitioner(True)
