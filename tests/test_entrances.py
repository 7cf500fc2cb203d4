"""Every way in gives the program that `lower` gives."""

import os

import pytest
import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.pass_base import ExportPass
from executorch.exir.pass_manager import PassManager
from executorch.export import ExportRecipe, LoweringRecipe
from executorch.export import export as export_with_recipe
from torch.nn import functional

import et_passkit
from et_passkit.api.toolchains import toolchain_of
from et_passkit.testing import Case
from support import HTP, SMALL, export, operators


def forward(m, x):
    y = m.norm(m.conv(x)).relu().clone().expand(2, 4, 8, 8)
    return functional.max_pool2d(y, 3, 3, 1, ceil_mode=True)


MODEL = Case("", forward, parts=SMALL.parts)


def drop_in(target, partitioner):
    return et_passkit.to_edge_transform_and_lower(export(MODEL), partitioner=[partitioner])


def stock_steps(target, partitioner):
    """What a user of ExecuTorch's own function gives it for this backend."""
    toolchain = toolchain_of(et_passkit.plan(target))
    program = toolchain.prepare(export(MODEL), partitioner)
    passes = toolchain.backend_passes(program, partitioner, ())
    return program, {"transform_passes": passes, "compile_config": toolchain.compile_config()}


def drop_in_with_the_vendors_passes(target, partitioner):
    program, options = stock_steps(target, partitioner)
    return et_passkit.to_edge_transform_and_lower(program, partitioner=[partitioner], **options)


def wrapper(target, partitioner):
    program, options = stock_steps(target, partitioner)
    wrapped = et_passkit.WithPasses(partitioner)
    return exir.to_edge_transform_and_lower(program, partitioner=[wrapped], **options)


def from_recipe(recipe, target):
    model, inputs = MODEL.build()
    session = export_with_recipe(model, [inputs], et_passkit.add_to_recipe(recipe, target))
    return session.get_edge_program_manager()


def recipe(target, partitioner):
    if target == HTP:
        from executorch.backends.qualcomm.recipes import QNNRecipeType

        return from_recipe(ExportRecipe.get_recipe(QNNRecipeType.FP16, soc_model="SM8650"), target)
    return from_recipe(ExportRecipe(lowering_recipe=LoweringRecipe([partitioner])), target)


def program_of(edge):
    """The operators on the CPU, the result's shape, and the operators of each delegate."""
    program = edge.exported_program()
    lowered = (m for m in program.graph_module.children() if hasattr(m, "original_module"))
    (result,) = program.graph.output_node().args[0]
    return (
        operators(program),
        result.meta["val"].shape,
        [operators(m.original_module) for m in lowered],
    )


needs_qnn = pytest.mark.skipif(not os.environ.get("QNN_SDK_ROOT"), reason="needs the QNN libraries")


@pytest.mark.parametrize("entrance", [drop_in, drop_in_with_the_vendors_passes, wrapper, recipe])
@pytest.mark.parametrize(
    "target", ["xnnpack", pytest.param(HTP, marks=[needs_qnn, pytest.mark.main_version])]
)
def test_an_entrance_gives_the_program_of_lower(target, entrance):
    model, inputs = MODEL.build()
    expected = program_of(et_passkit.lower(model, inputs, target))
    assert expected[1] == model(*inputs).shape
    toolchain = toolchain_of(et_passkit.plan(target))
    with toolchain.session():
        assert program_of(entrance(target, toolchain.partitioner(False))) == expected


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
    et_passkit.lower(*MODEL.build(), HTP, quantizer="int8")
    assert torch.backends.mkldnn.enabled == enabled
