"""Every way in gives the program that `lower` gives."""

from collections import Counter
from dataclasses import dataclass, replace

import pytest
import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from executorch.exir.pass_base import ExportPass
from executorch.exir.pass_manager import PassManager
from executorch.export import ExportRecipe, LoweringRecipe, QuantizationRecipe
from executorch.export import export as export_with_recipe
from torch.nn import functional
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import et_passkit
from benchmarks.quantized import toolchain_of
from et_passkit.testing import Case
from support import HTP, SMALL, U55, export, lower_on_example, needs_qnn, operators

pytestmark = pytest.mark.end_to_end


def forward(m, x):
    y = m.norm(m.conv(x)).relu().clone().expand(2, 4, 8, 8)
    return functional.max_pool2d(y, 3, 3, 1, ceil_mode=True)


MODEL = Case("", forward, parts=SMALL.parts)


@dataclass
class Flow:
    """What a user's own code does before it calls an entrance."""

    target: str
    is_int8: bool

    def __post_init__(self):
        self.plan, self.toolchain = et_passkit.plan(self.target), toolchain_of(self.target)
        self.partitioner = self.toolchain.partitioner(self.is_int8)

    def program(self):
        if not self.is_int8:
            return export(MODEL)
        module = self.plan.pre_quant(export(MODEL)).module(check_guards=False)
        observed = prepare_pt2e(module, self.toolchain.quantizer())
        observed(*(inputs := MODEL.build()[1]))
        return torch.export.export(convert_pt2e(observed), inputs)

    def stock_steps(self):
        """What a user of ExecuTorch's own function gives it for this backend."""
        program = self.toolchain.prepare(self.program(), self.partitioner)
        passes = self.toolchain.backend_passes(program, self.partitioner, ())
        config = self.toolchain.compile_config()
        return program, {"transform_passes": passes, "compile_config": config}


def drop_in(flow):
    return et_passkit.to_edge_transform_and_lower(flow.program(), partitioner=[flow.partitioner])


def drop_in_with_the_vendors_passes(flow):
    program, options = flow.stock_steps()
    return et_passkit.to_edge_transform_and_lower(
        program, partitioner=[flow.partitioner], **options
    )


def wrapper(flow):
    program, options = flow.stock_steps()
    wrapped = et_passkit.WithPasses(flow.partitioner)
    with et_passkit.open_seams(wrapped.passkit_plan):
        return exir.to_edge_transform_and_lower(program, partitioner=[wrapped], **options)


def from_recipe(recipe, plan):
    model, inputs = MODEL.build()
    with et_passkit.open_seams(plan):
        session = export_with_recipe(model, [inputs], et_passkit.add_to_recipe(recipe, plan))
    return session.get_edge_program_manager()


def recipe(flow):
    lowering = LoweringRecipe(
        [flow.partitioner], edge_compile_config=flow.toolchain.compile_config()
    )
    found = ExportRecipe(lowering_recipe=lowering)
    if flow.target == HTP:
        from executorch.backends.qualcomm.recipes import QNNRecipeType

        found = ExportRecipe.get_recipe(QNNRecipeType.FP16, soc_model="SM8650")
    if flow.is_int8:
        found = replace(found, quantization_recipe=QuantizationRecipe([flow.toolchain.quantizer()]))
    return from_recipe(found, flow.plan)


def program_of(edge, target):
    """The result's shape, the operators on the CPU, and each delegate's, or Vela's bytes."""
    program = edge.exported_program()
    (result,) = program.graph.output_node().args[0]
    delegates = [
        delegate.processed_bytes if target == U55 else Counter(operators(delegate.original_module))
        for delegate in get_lowered_backend_modules(program.graph_module)
    ]
    on_cpu = [name for name in operators(program) if name != "alloc"]  # A recipe has serialised.
    return result.meta["val"].shape, on_cpu, delegates


# A second plan cannot know that the first made the space-to-depth which it finds.
@pytest.mark.filterwarnings("ignore:The graph is already quantized")
@pytest.mark.parametrize(
    ("target", "is_int8"),
    [
        ("xnnpack", False),
        ("xnnpack", True),
        pytest.param(U55, True, marks=pytest.mark.main_version),
        pytest.param(HTP, False, marks=[needs_qnn, pytest.mark.main_version]),
    ],
)
def test_each_entrance_gives_the_program_of_lower(target, is_int8):
    model, inputs = MODEL.build()
    options = {"quantizer": "int8", "calibration": [inputs]} if is_int8 else {}
    expected = program_of(et_passkit.lower(model, inputs, target, **options), target)
    assert expected[0] == model(*inputs).shape and expected[2]
    for entrance in (drop_in, drop_in_with_the_vendors_passes, wrapper, recipe):
        with toolchain_of(target).session():
            found = program_of(entrance(Flow(target, is_int8)), target)
        assert found == expected, entrance.__name__


def test_a_recipe_with_a_pass_manager_runs_it_and_ours():
    seen = []
    manager = PassManager([lambda module: seen.append(operators(module)) or ExportPass()(module)])
    lowering = LoweringRecipe([XnnpackPartitioner()], [lambda method, program: manager])
    plan = et_passkit.plan("xnnpack")
    from_recipe(ExportRecipe(lowering_recipe=lowering), plan)
    assert "post_quant" in {record.stage for record in plan.report.passes}
    assert len(seen) == 1


@needs_qnn
@pytest.mark.main_version
@pytest.mark.parametrize("enabled", [True, False])
def test_qualcomms_flow_leaves_mkldnn_as_it_was(enabled, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
    monkeypatch.setattr(
        "executorch.backends.qualcomm.utils.qnn_sdk_setup._host_is_amd", lambda: True
    )
    lower_on_example(*MODEL.build(), HTP, quantizer="int8")
    assert torch.backends.mkldnn.enabled == enabled
