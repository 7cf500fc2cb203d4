"""What `lower` returns knows its own history."""

import copy

import pytest
import torch
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig
from executorch.exir.pass_base import ExportPass
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from torch import nn

import et_passkit
from benchmarks.quantized import toolchain_of
from support import HTP, U55, lower_on_example, needs_qnn, seeded

pytestmark = pytest.mark.end_to_end


def linear(width, target, **options):
    model, batches = seeded(lambda: nn.Linear(width, 4), (1, width), 2)
    return lower_on_example(model, batches[0], target, **options)


def test_one_plan_for_two_models_gives_each_its_own_header():
    plan = et_passkit.plan("xnnpack")
    small, large = linear(8, plan), linear(4096, plan)
    large.to_executorch()
    small.to_executorch()
    assert plan.report is large.report is not small.report
    for edge, width in ((small, 8), (large, 4096)):
        alone = linear(width, "xnnpack")
        alone.to_executorch()
        assert edge.report.to_header() == alone.report.to_header()
        assert len(edge.report.passes) == len(alone.report.passes)
    assert small.report.firmware.arena_bytes < 4 * 4096 <= large.report.firmware.arena_bytes


@pytest.mark.main_version
@pytest.mark.parametrize("derive", [lambda edge: edge.transform([ExportPass()]), copy.deepcopy])
def test_a_derived_result_is_serialised_and_run_as_the_first(derive):
    edge = linear(8, U55, quantizer="int8", quantized_io=True)
    derived, x = derive(edge), torch.randn(1, 8)
    assert isinstance(derived, EdgeProgramManager) and derived.report.io.inputs[0].dtype == "int8"
    assert derived.to_executorch().buffer == et_passkit.to_executorch(edge).buffer
    assert derived.report.firmware.scratch_bytes > 0
    assert torch.equal(et_passkit.simulator(derived)(x), et_passkit.simulator(edge)(x))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.full((256,), 5.0))

    def forward(self, x):
        return self.total.add_(x) * 2


def test_a_config_is_obeyed_and_the_state_still_ships():
    edge = et_passkit.lower(Counter(), (x := torch.ones(256),), "xnnpack")
    edge.to_executorch()
    usual = edge.report.firmware.arena_bytes
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False)
    )
    program = Runtime.get().load_program(edge.to_executorch(config).buffer)
    assert edge.report.firmware.arena_bytes < usual and config.passes == []
    assert program.load_method("forward").execute([x])[0].unique().tolist() == [12]


class Pairs(nn.Module):
    def forward(self, x):
        return x.reshape(2, x.shape[1] // 2, 2, 8).amax(2)


def test_a_view_whose_bound_is_above_its_base_s_still_loads():
    sizes = ({1: torch.export.Dim.AUTO(max=32)},)
    edge = et_passkit.lower(Pairs(), (torch.randn(2, 16, 8),), "xnnpack", dynamic_shapes=sizes)
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    for x in (torch.randn(2, 6, 8), torch.randn(2, 32, 8)):
        assert torch.equal(program.load_method("forward").execute([x])[0], Pairs()(x))


@needs_qnn
@pytest.mark.main_version
def test_the_drop_in_keeps_each_method_s_name_in_its_delegates():
    models = {"encode": nn.Linear(16, 4).eval(), "decode": nn.Linear(4, 16).eval()}
    inputs = {name: (torch.randn(1, model.in_features),) for name, model in models.items()}
    programs = {name: torch.export.export(model, inputs[name]) for name, model in models.items()}
    with (toolchain := toolchain_of(HTP)).session():
        partitioners = {name: [toolchain.partitioner(False)] for name in models}
        edge = et_passkit.to_edge_transform_and_lower(programs, partitioner=partitioners)
    for name, model in models.items():
        run = et_passkit.simulator(edge, name)  # The runtime looks a graph up by its method's name.
        assert "emulator" in run.ran_on
        torch.testing.assert_close(run(*inputs[name]), model(*inputs[name]), atol=0.01, rtol=0)
