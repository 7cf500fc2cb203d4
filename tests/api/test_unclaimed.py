"""ExecuTorch's own backends that no plugin claims. They lower here, and do not run."""

import logging

import pytest
import torch
from executorch import exir
from torch import nn

import et_passkit
from et_passkit import PasskitError, WithPasses
from support import Case, export

pytestmark = pytest.mark.main_version
MODEL = Case(
    "",
    lambda m, x: m.b(m.a(x).clone().relu()).expm1(),
    (1, 3, 10, 10),
    parts={"a": lambda: nn.Conv2d(3, 8, 3), "b": lambda: nn.Linear(8, 8)},
)


def vulkan():
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.backends.vulkan.quantizer import vulkan_quantizer as own

    quantizer = own.VulkanQuantizer().set_global(own.get_symmetric_quantization_config())
    return VulkanPartitioner(), quantizer, "VulkanBackend"


def core_ml():
    import coremltools
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner
    from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer

    specs = CoreMLBackend.generate_compile_specs(minimum_deployment_target=coremltools.target.iOS17)
    config = coremltools.optimize.torch.quantization.LinearQuantizerConfig.from_dict(
        {"global_config": {"activation_dtype": torch.quint8}}
    )
    partitioner = CoreMLPartitioner(
        skip_ops_for_coreml_delegation=["aten.expm1.default"], compile_specs=specs
    )
    return partitioner, CoreMLQuantizer(config), "CoreMLBackend"


@pytest.fixture(params=[vulkan, core_ml])
def backend(request, monkeypatch, tmp_path):
    level, handlers = logging.root.level, logging.root.handlers[:]
    monkeypatch.chdir(tmp_path)  # Core ML writes its package here.
    yield request.param()
    logging.root.setLevel(level)  # Both configure the root logger.
    logging.root.handlers = handlers


def fired(report):
    return {record.name for record in report.passes if record.changed}


@pytest.mark.parametrize("is_quantized", [False, True])
def test_lower_runs_the_core_passes_and_says_what_it_could_not_do(backend, is_quantized):
    (partitioner, quantizer, name), (model, inputs) = backend, MODEL.build()
    options = {"quantizer": quantizer, "calibration": [inputs]} if is_quantized else {}
    edge = et_passkit.lower(model, inputs, partitioner, **options)
    edge.to_executorch()
    report = edge.report
    assert report.firmware.backends == (name,) and "core.remove_redundant_ops" in fired(report)
    assert [remark.operator for remark in report.on_cpu] == ["expm1"]
    assert not report.accuracy.is_simulated and f"nothing here runs {name}" in str(report)
    assert report.accuracy.sqnr_db > 25 and (report.accuracy.sqnr_db < 70) == is_quantized


def test_the_wrapper_runs_them_inside_the_stock_call(backend):
    wrapper = WithPasses(backend[0])
    edge = exir.to_edge_transform_and_lower(export(MODEL), partitioner=[wrapper])
    assert edge.exported_program().graph_module.lowered_module_0.backend_id == backend[2]
    assert fired(wrapper.passkit_plan.report) == {"core.remove_redundant_ops"}


def test_a_preset_is_refused_with_the_way_out(backend):
    with pytest.raises(PasskitError, match=r"No plugin claims \w+Partitioner.*vendor's Quantizer"):
        et_passkit.lower(*MODEL.build(), backend[0], quantizer="int8")
