"""`edit.emit`: replacements written as plain PyTorch."""

import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge
from torch.export import Dim
from torch.nn import functional

from et_passkit import PassError, PassSpec
from et_passkit.engine import Rewrite, arguments, operand, shape
from et_passkit.testing import Case, assert_pass, on_runtime, plan_of
from et_passkit.testing.corpus import cond
from support import export, operators

PLACES = pytest.mark.parametrize(
    "place", [{"stage": "pre_quant"}, {}, {"scope": "delegate"}], ids=["aten", "edge", "delegate"]
)
DYNAMIC = ({0: Dim("n", min=1, max=6), 2: Dim("h", min=2, max=12)},)
TANH = Case("tanh", lambda m, x: x.sin().tanh().cos(), (2, 3, 4))
EYE = torch.eye(4)


def emitting(function, *more, anchor="tanh", **fields):
    class Emit(Rewrite):
        anchors = (anchor,)

        def match(self, node, program):
            return node

        def replace(self, node, edit):
            result = edit.emit(function, operand(node), *more)
            edit.substitute(node, result[-1] if isinstance(result, tuple) else result)

    return PassSpec("acme.emit", Emit, **fields)


def tanh(x):
    return 2 * (2 * x).sigmoid() - 1


def in_place(x):
    y = x * 2
    y[:, :1].neg_().neg_()
    return y.sigmoid_().mul_(2).sub_(1)


SPELLINGS = {
    "scalars": (tanh,),
    "views": (lambda x: tanh(x.transpose(0, 2).reshape(-1)).view(4, 3, 2).permute(2, 1, 0),),
    "composite": (lambda x: tanh(functional.linear(x, EYE)),),
    "given_tensor": (lambda x, weight, gain: tanh(x @ weight) * gain, EYE, 1.0),
    "literal_tensor": (lambda x: tanh(x) * torch.tensor([1.0, 1.0, 1.0, 1.0]),),
    "casts": (lambda x: tanh(x.double()).float().clone(),),
    "several_results": (lambda x: (x.abs(), tanh(torch.cat(x.chunk(2, -1), -1))),),
    "comparison": (lambda x: torch.where(x > 0, tanh(x.abs()), -tanh(x.abs())),),
    "in_place": (in_place,),
}


@PLACES
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_plain_pytorch_becomes_nodes_that_run(spelling, place):
    spec = emitting(*SPELLINGS[spelling], assumes_finite=True)
    outcome = assert_pass(spec, *TANH.build(), **place)
    assert not outcome.find("tanh")
    (sigmoid, *_) = outcome.find("sigmoid")
    assert "cases.py" in sigmoid.meta["stack_trace"]


@PLACES
def test_dynamic_sizes_stay_dynamic(place):
    def by_rows(x):
        n, c, h = x.shape
        return tanh(x.reshape(n * c, h) * h / h).reshape(n, c, h)

    model, inputs = TANH.build()
    outcome = assert_pass(emitting(by_rows), model, inputs, dynamic_shapes=DYNAMIC, **place)
    assert outcome.find("sym_size")
    if not place:
        other = torch.randn(5, 3, 7)
        edge = plan_of(emitting(by_rows)).transform(
            to_edge(torch.export.export(model, inputs, dynamic_shapes=DYNAMIC))
        )
        torch.testing.assert_close(on_runtime(edge)(other)[0], model(other))


@PLACES
def test_a_branch_gets_its_scalars_without_a_weight(place):
    case = Case("", lambda m, x: cond(x.sum() > 0, torch.tanh, lambda t: (-t).tanh(), (x,)), (4,))
    assert len(assert_pass(emitting(tanh), *case.build(), **place).find("sigmoid")) == 2


def test_composites_stay_whole_for_the_quantizer_and_decompose_on_edge():
    spec = emitting(SPELLINGS["composite"][0], assumes_finite=True)
    assert assert_pass(spec, *TANH.build(), stage="pre_quant").find("linear")
    assert not assert_pass(spec, *TANH.build()).find("linear")


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("linear", SPELLINGS["composite"][0]),
        ("silu", lambda x: functional.silu(2 * x + 40) * 0 + tanh(x)),
    ],
)
def test_an_operator_in_emits_stays_whole_on_edge(name, function):
    spec = emitting(function, emits=f"aten.{name}.default", assumes_finite=True)
    assert assert_pass(spec, *TANH.build(), on_runtime=False).find(name)


def test_a_program_without_dim_orders_gets_none():
    edge = to_edge(export(TANH), compile_config=EdgeCompileConfig(_skip_dim_order=True))
    program = plan_of(emitting(SPELLINGS["casts"][0])).transform(edge).exported_program()
    assert "to" in operators(program)
    assert "dim_order" not in program.graph_module.code


def test_an_operand_and_its_in_place_result_are_told_apart():
    class Subtract(Rewrite):
        anchors = ("sub",)

        def match(self, node, program):
            return node

        def replace(self, node, edit):
            args = arguments(node)
            edit.replace(node, edit.emit(lambda a, b: a + -b, args["input"], args["other"]))

    case = Case("", lambda m, x: (y := x.sin()).cos().relu_() - y)
    assert_pass(PassSpec("acme.a", Subtract), *case.build(), stage="pre_quant")


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: x.sigmoid_(), "changes an operand in place"), (lambda x: None, "return tensors")],
)
def test_a_function_that_cannot_be_emitted_says_why(function, message):
    with pytest.raises(PassError, match=message):
        plan_of(emitting(function), stage="pre_quant").pre_quant(export(TANH))


def test_a_size_that_was_fixed_after_export_is_a_number():
    """ExecuTorch's `to_edge` does this to the program that it is given."""
    program = torch.export.export(*TANH.build(), dynamic_shapes=({0: Dim.AUTO},))
    (source,) = program.graph.find_nodes(op="placeholder")
    assert int(source.meta["val"].shape[0]) == 2
    plan = plan_of(emitting(lambda x: tanh(x.flatten()).view(shape(source))), stage="pre_quant")
    plan.pre_quant(program)
    assert (plan.report.rewrites, plan.report.verdict) == (1, "verified")
