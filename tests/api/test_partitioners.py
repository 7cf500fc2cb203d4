import warnings

import pytest
import torch
from executorch import exir
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import et_passkit
from et_passkit import PassesMixin, PasskitWarning, VerificationError, WithPasses
from et_passkit.builtin.xnnpack.toolchain.lowering import Xnnpack
from et_passkit.testing import Case, assert_same_meaning
from support import SMALL, WRONG_PLUGIN, export, operators


class Nothing(Partitioner):
    def partition(self, exported_program):
        return PartitionResult(exported_program, {})


def named(target):
    return type("Named", (PassesMixin, Nothing), {"passkit_target": target})()


def test_plugins_recognise_their_partitioners_and_chips():
    assert (
        et_passkit.plan(EthosUPartitioner(EthosUCompileSpec("Ethos-U85-256"))).target
        == "arm:ethos-u85-256"
    )
    assert et_passkit.plan(type("Mine", (XnnpackPartitioner,), {})()).target == "xnnpack"
    assert et_passkit.plan(WithPasses(XnnpackPartitioner())).target == "xnnpack"
    assert et_passkit.plan(Nothing()).target == "core"


def test_the_wrapper_runs_passes_inside_the_stock_call_and_keeps_operators_whole():
    def forward(m, x):
        return m.linear(m.norm(m.conv(x)))

    case = Case("", forward, parts={**SMALL.parts, "linear": lambda: nn.Linear(8, 2)})
    wrapper = WithPasses(XnnpackPartitioner())
    edge = exir.to_edge_transform_and_lower(export(case), partitioner=[wrapper])
    assert wrapper.passkit_plan.report.rewrites == 1
    assert operators(edge.exported_program()) == ["executorch_call_delegate", "getitem"]
    assert_same_meaning(case.build()[0], edge, case.build()[1])


def test_the_wrapper_says_when_it_had_no_chance():
    with pytest.warns(PasskitWarning, match="no chance to run passes"):
        exir.to_edge(export(SMALL)).to_backend(WithPasses(XnnpackPartitioner()))


def test_the_mixin_runs_the_passes_of_its_target():
    edge = exir.to_edge_transform_and_lower(export(SMALL), partitioner=[named("xnnpack")])
    assert "batch_norm" not in operators(edge.exported_program())


def test_the_drop_in_gives_each_method_the_passes_of_its_partitioners():
    seen = []
    arm, qualcomm = named("arm"), named("qualcomm")
    edge = et_passkit.to_edge_transform_and_lower(
        {name: export(SMALL) for name in ("both", "plain", "unclaimed")},
        transform_passes={"plain": [seen.append]},
        partitioner={"both": [arm, qualcomm], "unclaimed": [Nothing()]},
    )
    both, plain, unclaimed = (
        operators(edge.exported_program(m)) for m in ("both", "plain", "unclaimed")
    )
    assert "pixel_unshuffle" in both
    assert all(
        "tosa_dim_order" in n.meta
        for n in edge.exported_program("both").graph.nodes
        if n.op == "placeholder"
    )
    assert "clone" in plain
    assert "clone" not in unclaimed
    assert len(seen) == 1
    assert len(arm.passkit_plan.report.passes) == len(arm.passkit_plan.steps)


def test_the_drop_in_raises_our_errors_unwrapped(install):
    install(
        "acme",
        WRONG_PLUGIN.replace("def pre_quant_passes", "def annotate_layout").partition(
            "@hookimpl\ndef post"
        )[0],
    )
    with pytest.raises(VerificationError):
        et_passkit.to_edge_transform_and_lower(export(SMALL), partitioner=[named("acme")])


def quantized(case):
    inputs = case.build()[1]
    observed = prepare_pt2e(
        export(case).module(), Xnnpack(et_passkit.Context("xnnpack")).quantizer()
    )
    observed(*inputs)
    return convert_pt2e(observed), inputs


def test_a_graph_that_is_already_quantized_is_told_once_what_it_missed(install):
    install("acme", WRONG_PLUGIN.partition("@hookimpl\ndef post")[0])
    programs = {name: torch.export.export(*quantized(SMALL)) for name in ("first", "second")}
    with pytest.warns(
        PasskitWarning, match=r"too late for acme\.relu_to_tanh.*et_passkit\.lower"
    ) as caught:
        et_passkit.to_edge_transform_and_lower(programs, partitioner=[named("acme")])
    assert sum(warning.category is PasskitWarning for warning in caught) == 1


def test_a_quantized_graph_that_missed_nothing_is_told_nothing():
    module, inputs = quantized(SMALL)
    with warnings.catch_warnings():
        warnings.simplefilter("error", PasskitWarning)
        result = et_passkit.plan("xnnpack").pre_quant(module)
    assert torch.equal(result(*inputs), module(*inputs))
