import copy

import pytest
import torch

from et_passkit import PassSpec
from et_passkit.testing import (
    CORPUS,
    Case,
    assert_conforms,
    assert_pass,
    assert_same_meaning,
    check_plugin,
)
from support import SMALL

BAD_PASSES = """
from torch.fx.passes.infra.pass_base import PassResult
from et_passkit.engine import Rewrite, operand

def counts(module):
    meta = module.graph.output_node().meta
    meta["runs"] = meta.get("runs", 0) + 1

class Scribbles(Rewrite):
    anchors = ("relu",)
    def match(self, node, program):
        node.meta["seen"] = True
    def replace(self, match, edit): ...

class DropsRelu(Rewrite):
    anchors = ("relu",)
    def match(self, node, program):
        return node
    def replace(self, node, edit):
        edit.replace(node, operand(node))

def boasts():
    return lambda module: PassResult(module, True)

def restless():
    return counts
"""


@pytest.mark.parametrize(
    ("fields", "check"),
    [
        ("'et_passkit_bad_passes:boasts', after='bad.a'", "valid order"),
        ("'et_passkit_bad_passes:restless'", "idempotence"),
        ("'et_passkit_bad_passes:boasts'", "truthful modified"),
        ("'et_passkit_bad_passes:Scribbles'", "input untouched"),
        ("'et_passkit_bad_passes:DropsRelu', default=False", "meaning kept"),
        ("'et_passkit_bad_passes:DropsRelu', targets='xnnpack'", "meaning kept"),
        ("__import__('torch').fx.Transformer, scopes=()", "light import"),
    ],
)
def test_each_check_can_fail(install, offer, fields, check):
    install("helpers", BAD_PASSES, "et-passkit-bad-passes")
    offer("bad", post_quant_passes=f"PassSpec('bad.a', {fields})")
    findings = check_plugin("bad", graphs=0, cases=(SMALL,))
    assert [name for name, found in findings.items() if found] == [check]


BAD_TARGET = """
from et_passkit import Part, Preset, RuntimeSimulator, Target, Toolchain, hookimpl
from executorch.exir.backend.partitioner import Partitioner, PartitionResult

class Nothing(Partitioner):
    def partition(self, program):
        return PartitionResult(program, {{}})

class Idle(Toolchain):
    def partitioner(self, quantized):
        return Nothing()

class Skewed(RuntimeSimulator):
    def load(self, method):
        run = super().load(method)
        return lambda inputs: [1.1 * y for y in run(inputs)]

@hookimpl
def declare_target(context):
    return Target({})

@hookimpl
def declare_parts(context):
    return [{}]
"""


@pytest.mark.parametrize(
    ("target", "part", "finding"),
    [
        ("", "Preset('w3', '', quantizer=lambda *_: 1 / 0)", "in w3 for bad: .*ZeroDivisionError"),
        ("", "Part('simulator', 'skewed', Skewed, '')", "in float for bad: .*SQNR of 20.0 dB"),
        ("toolchain=Idle", "", "takes no part of any model"),
    ],
)
def test_a_target_must_ship_models_in_every_preset(install, target, part, finding):
    install("bad", BAD_TARGET.format(target, part))
    with pytest.raises(AssertionError, match=f"models ship: .*{finding}"):
        assert_conforms("bad", cases=(), graphs=0)


def test_random_graphs_find_what_the_cases_miss(install, offer):
    install("helpers", BAD_PASSES.replace("relu", "convolution"), "et-passkit-bad-passes")
    offer("bad", post_quant_passes="PassSpec('bad.a', 'et_passkit_bad_passes:DropsRelu')")
    with pytest.raises(AssertionError, match=r"(?s)meaning kept: .*def forward\(m, x\)"):
        assert_conforms("bad", cases=(), graphs=10)


@pytest.mark.parametrize("plugin", ["core", "xnnpack"])
def test_the_host_conforms(plugin):
    assert_conforms(plugin)


@pytest.mark.parametrize("case", CORPUS, ids=str)
def test_every_case_of_the_corpus_runs_with_no_pass(case):
    """The suite excuses what ExecuTorch gets wrong alone, so such a case would check nothing."""
    nothing = PassSpec("test.nothing", lambda: lambda module: None)
    options = {"dynamic_shapes": case.dynamic_shapes, "on_runtime": case.on_runtime}
    assert_pass(nothing, *case.build(), fires=False, **options)


def test_the_eager_comparison_allows_the_models_own_rounding_and_no_more():
    """After this relu, the few values that are left are small beside the sums that made them."""
    case = Case(
        "",
        lambda m, x: (m.norm(m.conv(x + 40)) - m.floor).relu(),
        parts=SMALL.parts | {"floor": lambda: torch.zeros(())},
    )
    model, inputs = case.build()
    model.floor.copy_(model(*inputs).max().detach() - 1e-3)
    assert_pass("core.fold_batch_norm", model, inputs)
    program = torch.export.export(copy.deepcopy(model), inputs)
    model.floor -= 0.01
    with pytest.raises(AssertionError, match="differs in the module"):
        assert_same_meaning(model, program, inputs)


def test_assert_pass_fails_on_the_wrong_expectation():
    case = Case("", lambda m, x: x.clone())
    with pytest.raises(AssertionError, match=r"(?s)did not fire.*alias an input"):
        assert_pass("core.remove_redundant_ops", *case.build())
    with pytest.raises(AssertionError, match=r"(?s)fired.*- \w*clone"):
        assert_pass("core.remove_redundant_ops", *SMALL.build(), fires=False)


def test_a_case_that_does_not_export_is_a_finding():
    broken = Case("data_dependent", lambda m, x: x if x.sum() > 0 else -x)
    with pytest.raises(
        AssertionError, match=r"(?s)cases export: no pass was tried.*data_dependent"
    ):
        assert_conforms("core", graphs=0, cases=(broken,))
