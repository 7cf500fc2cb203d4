"""How plans run passes, ours and foreign ones, on each kind of program."""

import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportedProgramPassBase, ExportPass
from torch import nn
from torch.fx.passes.infra.pass_base import PassResult

from et_passkit import Observer, PassError, PasskitError, PassSpec, plan
from et_passkit.engine import Program, Rewrite
from et_passkit.testing import Case, assert_pass, assert_same_meaning, plan_of
from support import SMALL, edge_of, export, operators, snapshot

SINE = Case(
    "sine",
    lambda m, x: (x.sin() * m.gain).neg(),
    (4,),
    parts={"gain": lambda: nn.Parameter(torch.rand(4))},
)


class NegateByProduct(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        if op is exir_ops.edge.aten.neg.default:
            return super().call_operator(exir_ops.edge.aten.mul.Scalar, (args[0], -1.0), {}, meta)
        return super().call_operator(op, args, kwargs, meta)


class Vandal(ExportedProgramPassBase):
    def call(self, program):
        for tensor in program.state_dict.values():
            tensor.data.zero_()
        for node in program.graph.nodes:
            node.meta["spoiled"] = True
            node.args = ()
        raise ValueError("halfway")


@pytest.mark.parametrize("target", ["arm", "samsung", "qualcomm", "xnnpack"])
def test_no_entrance_changes_its_argument(target):
    made, exported, edge = plan(target), export(SMALL), edge_of(SMALL)
    module = exported.module()
    subjects = (exported, module, edge.exported_program())
    before = list(map(snapshot, subjects))
    assert isinstance(made.pre_quant(exported), torch.export.ExportedProgram)
    assert isinstance(made.pre_quant(module), torch.fx.GraphModule)
    made.preprocess(edge.exported_program())
    result = edge.transform(made.edge_passes(), made.compile_config())
    assert list(map(snapshot, subjects)) == before
    assert made.report.verdict == "verified"
    assert_same_meaning(SMALL.build()[0], result, SMALL.build()[1])


def test_weights_are_shared_also_through_a_foreign_pass():
    edge = edge_of(SINE)
    result = plan_of(PassSpec("acme.a", NegateByProduct)).transform(edge)
    assert (
        result.exported_program().state_dict["gain"] is edge.exported_program().state_dict["gain"]
    )


def test_an_existing_export_pass_is_shipped_unchanged():
    outcome = assert_pass(PassSpec("acme.a", NegateByProduct), *SINE.build())
    assert (outcome.record.added, outcome.record.removed) == ({"mul": 1}, {"neg": 1})


def test_an_address_may_name_a_ready_pass(install):
    install("acme", "def mark(module):\n    module.graph.output_node().meta['mark'] = 1")
    assert_pass(PassSpec("acme.a", "et_passkit_acme:mark"), *SINE.build(), on_runtime=False)


def test_a_replay_that_changes_nothing_is_no_change():
    assert_pass(PassSpec("acme.a", ExportPass), *SMALL.build(), fires=False)


@pytest.mark.parametrize("answer", [lambda module: PassResult(module, False), lambda module: None])
def test_a_change_is_found_whatever_the_pass_says(answer):
    def marks(module):
        Program(module).find({"sin"})[0].meta["mark"] = 1
        return answer(module)

    made = plan_of(PassSpec("acme.a", lambda: marks))
    assert Program(made.transform(edge_of(SINE)).exported_program()).find({"sin"})[0].meta["mark"]
    assert made.report.passes[0].changed


def test_a_crash_names_the_pass_and_leaves_the_program_whole():
    edge = edge_of(SMALL)
    before = snapshot(edge.exported_program())
    with pytest.raises(
        PassError, match=r"acme\.vandal of this test failed: ValueError: halfway"
    ) as raised:
        plan_of(PassSpec("acme.vandal", Vandal)).transform(edge)
    assert isinstance(raised.value.__cause__, ValueError)
    assert snapshot(edge.exported_program()) == before


def test_weights_that_were_loaded_are_protected_too(tmp_path):
    torch.export.save(export(SMALL), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    before = snapshot(loaded)
    with pytest.raises(PassError):
        plan_of(PassSpec("acme.vandal", Vandal), stage="pre_quant").pre_quant(loaded)
    assert snapshot(loaded) == before


def test_a_factory_that_does_not_import_names_its_distribution(offer):
    offer("acme", post_quant_passes="PassSpec('acme.a', 'nowhere:Pass')")
    with pytest.raises(
        PassError, match=r"acme\.a of et-passkit-acme 1\.0 failed: ModuleNotFoundError"
    ):
        plan("acme").transform(edge_of(SINE))


def test_a_rewrite_that_never_settles_is_an_error():
    class Restless(Rewrite):
        anchors = ("sin",)

        def match(self, node, program):
            return node

        def replace(self, node, edit):
            edit.replace(node, edit.call_like(node))

    with pytest.raises(PassError, match="still matches"):
        plan_of(PassSpec("acme.a", Restless)).transform(edge_of(SINE))


def test_transform_keeps_the_config_of_the_manager():
    config = EdgeCompileConfig(_skip_dim_order=True)
    result = plan("qualcomm").transform(to_edge(export(SMALL), compile_config=config))
    assert result.compile_config._skip_dim_order
    assert "pixel_unshuffle" in operators(result.exported_program())
    assert "clone" not in operators(result.exported_program())
    assert not config._core_aten_ops_exception_list
    result.transform([ExportPass()]).to_executorch()


def test_observers_see_each_pass_in_order():
    class Log(Observer, list):
        def before_pass(self, step):
            self.append(step.name)

        def after_pass(self, record):
            self.append(record.verdict.status)

    passes = ["core.remove_redundant_ops", "arm.sum_keepdim"]
    plan("arm", only=passes, observers=[log := Log()]).transform(edge_of(SMALL))
    assert log == [passes[0], "verified", passes[1], "verified"]


def test_keyword_inputs_and_a_preserved_submodule_signature():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = SMALL.build()[0]

        def forward(self, input, *, shift, times=2):
            return {"y": self.inner(input.sin().clone()).clone() * times + shift}

    model, args, kwargs = Outer(), SMALL.build()[1], {"shift": torch.ones(16), "times": 3}
    exported = torch.export.export(model, args, kwargs, preserve_module_call_signature=("inner",))
    made = plan("xnnpack")
    torch.testing.assert_close(
        made.pre_quant(exported).module()(*args, **kwargs), model(*args, **kwargs)
    )
    assert made.report.verdict == "verified"


def test_a_long_graph_needs_no_recursion():
    def chain(m, x):
        for _ in range(700):
            x = x.sin().clone()
        return x

    assert operators(plan("xnnpack").pre_quant(export(Case("", chain, (2,))))) == ["sin"] * 700


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda made: made.pre_quant(nn.ReLU()), "torch.export.export"),
        (
            lambda made: made.pre_quant(torch.fx.symbolic_trace(nn.Linear(2, 2))),
            "records no shapes",
        ),
        (lambda made: made.pre_quant(edge_of(SINE).exported_program()), "before to_edge"),
        (
            lambda made: made.pre_quant(export(SINE), (torch.ones(5),)),
            r"must be torch.float32 of shape \[4\]",
        ),
        (lambda made: made.transform(export(SINE)), "to_edge"),
        (lambda made: made.preprocess(export(SINE)), "to_edge"),
        (lambda made: made.preprocess(edge_of(SINE)), "not a EdgeProgramManager"),
    ],
)
def test_the_wrong_kind_of_program_says_the_way_out(call, message):
    with pytest.raises(PasskitError, match=message):
        call(plan("arm"))
