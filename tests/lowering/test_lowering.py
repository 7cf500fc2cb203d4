import copy
import linecache

import pytest
import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.recipes.xnnpack_recipe_types import XNNPackRecipeType
from executorch.backends.xnnpack.utils.configs import get_transform_passes
from executorch.devtools.etrecord import parse_etrecord
from executorch.export import ExportRecipe
from executorch.export import export as export_with_recipe
from executorch.runtime import Runtime
from torch import nn
from torch.export import Dim

import et_passkit
from benchmarks import zoo
from et_passkit import PasskitError
from et_passkit.engine.internals import pytree
from et_passkit.engine.provenance import locate
from et_passkit.testing import Case, assert_same_meaning, on_runtime
from support import SMALL, export, operators, snapshot

pytestmark = pytest.mark.end_to_end
GOOD, FIRST = (torch.ones(2, 3, 8, 8),), torch.tensor([0])
BATCH = ({0: Dim("batch", max=8)},)


@pytest.mark.parametrize("name", ["mobilenet_v2", "vit"])
def test_real_models_run_through_xnnpack(name):
    model, inputs = zoo.build(*zoo.QUICK[name])
    plan = et_passkit.plan("xnnpack")
    edge = et_passkit.lower(model, inputs, plan)
    assert "executorch_call_delegate" in operators(edge.exported_program())
    assert plan.report.verdict == "verified"
    torch.testing.assert_close(on_runtime(edge)(*inputs)[0], model(*inputs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("quantizer", [None, "int8"])
@pytest.mark.parametrize("exported_first", [False, True])
def test_dynamic_shapes_survive(exported_first, quantizer):
    model, inputs = SMALL.build()
    options = {"quantizer": quantizer, "calibration": quantizer and [inputs, (inputs[0][:1],)]}
    if exported_first:
        program = torch.export.export(model, inputs, dynamic_shapes=BATCH)
        edge = et_passkit.lower(program, None, XnnpackPartitioner(), **options)
    else:
        edge = et_passkit.lower(model, inputs, "XNNPACK", dynamic_shapes=BATCH, **options)
    larger = inputs[0].repeat(3, 1, 1, 1)
    expected = model(larger)
    torch.testing.assert_close(
        on_runtime(edge)(larger)[0], expected, rtol=0, atol=0.02 * expected.max().item()
    )


class Gated(nn.Sequential):
    def forward(self, x):
        left, right = super().forward(x).chunk(2, 1)
        return left * right.sigmoid()


UP_TO_32 = ({0: Dim.AUTO(max=32)},)


@pytest.mark.parametrize("target", ["xnnpack", "core"])
def test_a_program_takes_the_largest_batch_that_was_declared(target, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)  # On AMD, QNN's tests turn it off.
    model, x = Gated(nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 3)), torch.randn(32, 4, 16, 6)
    edge = et_passkit.lower(model, (x[:2].clone(),), target, dynamic_shapes=UP_TO_32)
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    (found,) = program.load_method("forward").execute([x])
    torch.testing.assert_close(found, model(x), rtol=0, atol=1e-5)
    assert torch.backends.mkldnn.enabled


def test_a_size_that_an_earlier_trace_has_limited_is_refused():
    model, inputs = nn.Conv2d(4, 8, 1), (torch.randn(2, 4, 16, 6),)
    program = torch.export.export(model, inputs, dynamic_shapes=UP_TO_32)
    assert program.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0] < 16
    with pytest.raises(PasskitError, match=r"Axis 0 .* up to 32.* to 15\. .*export it again"):
        et_passkit.lower(program, None, "xnnpack")


def test_calibration_changes_neither_the_model_nor_the_data_nor_the_initial_state():
    def forward(m, x):
        m.count.add_(1)
        return m.norm(m.conv(x.mul_(2))) + m.count

    model, inputs = Case(
        "", forward, parts={**SMALL.parts, "count": lambda: torch.zeros(1)}
    ).build()
    before, data = snapshot(model), copy.deepcopy(inputs)
    edge = et_passkit.lower(
        model, inputs, "xnnpack", quantizer="int8", calibration=[inputs] * 3, only=[]
    )
    assert snapshot(model) == before
    assert torch.equal(inputs[0], data[0])
    assert edge.exported_program().state_dict["count"] == 0
    run = et_passkit.simulator(edge)
    first, second = (run(data[0].clone()) for _ in range(2))
    assert (second - first).mean() == pytest.approx(1, abs=0.1), "the count became a constant"


def test_keyword_inputs():
    model, (x,) = SMALL.build()
    assert_same_meaning(model, et_passkit.lower(model, {"x": x}, "xnnpack"), (x,))


def test_a_plugin_without_a_toolchain_lowers_to_the_portable_kernels(install):
    install("acme", "")
    edge, cost = et_passkit.measure(*SMALL.build(), "acme")
    assert (cost.delegates, cost.estimate) == (0, None)
    assert_same_meaning(SMALL.build()[0], edge, SMALL.build()[1])


def test_an_etrecord_maps_operators_to_source_lines(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = (make() for make in SMALL.parts.values())

        def forward(self, x):
            y = self.conv(x)
            return self.norm(y).sum(1)

    edge = et_passkit.lower(Model().eval(), SMALL.build()[1], "xnnpack", generate_etrecord=True)
    edge.to_executorch().get_etrecord().save(str(tmp_path / "record"))
    record = parse_etrecord(str(tmp_path / "record"))
    places = {
        node.meta["debug_handle"]: locate(node)
        for node in record.edge_dialect_program.graph.nodes
        if node.op == "call_function"
    }
    lines = [linecache.getline(place.file, place.line).strip() for place in places.values()]
    assert lines == ["y = self.conv(x)", "return self.norm(y).sum(1)"]
    executed = pytree.tree_leaves(record._debug_handle_map["forward"])
    assert places.keys() & set(executed)


@pytest.mark.parametrize(
    "kind", [XNNPackRecipeType.FP32, XNNPackRecipeType.PT2E_INT8_STATIC_PER_CHANNEL]
)
def test_a_plan_plugs_into_an_export_recipe(kind):
    model, inputs = SMALL.build()
    plan, stock = et_passkit.plan("xnnpack"), ExportRecipe.get_recipe(kind)
    session = export_with_recipe(model, [inputs], et_passkit.add_to_recipe(stock, plan))
    assert {record.stage for record in plan.report.passes if record.changed} == {
        "pre_quant",
        "post_quant",
    }
    assert not stock.lowering_recipe.edge_transform_passes
    expected = model(*inputs)
    actual = session.run_method("forward", inputs)[0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.02 * expected.max().item())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "model.pt"}, "torch.nn.Module or an ExportedProgram"),
        ({"inputs": None}, "needs example inputs"),
        ({"inputs": (torch.ones(2, 5, 8, 8),)}, "cannot capture the model"),
        ({"quantizer": "int4"}, "no preset 'int4'.* one of int8, dynamic-w8, "),
        ({"calibration": []}, "no use without a quantizer"),
        ({"quantizer": "int8", "calibration": []}, "calibration is empty"),
        (
            {"quantizer": "int8", "calibration": [(torch.ones(2, 3, 8, 8), 0.5)]},
            "batch 1 .* Labels, which are integers",
        ),
        *(
            (
                {"quantizer": "int8", "calibration": [GOOD, (GOOD[0].index_fill(0, FIRST, bad),)]},
                "batch 2 holds NaN",
            )
            for bad in (torch.nan, torch.inf, -torch.inf)
        ),
        ({"quantizer": "int8", "inputs": (GOOD[0] / 0,)}, "batch 1, the example, holds NaN"),
        ({"quantizer": "int8"}, r"sets ranges from data, and has none.*calibration=\[inputs\]"),
        ({"target": "arm", "quantizer": "int8"}, "needs a chip"),
        ({"target": et_passkit.plan("core"), "verify": False}, r"Give verify to plan\(\)"),
    ],
)
def test_bad_input_says_the_way_out(changes, message):
    model, inputs = SMALL.build()
    with pytest.raises(PasskitError, match=message):
        et_passkit.lower(**{"model": model, "inputs": inputs, "target": "xnnpack"} | changes)


def test_with_no_passes_the_result_is_that_of_the_stock_flow():
    case = Case("", lambda m, x: m.conv(x).expand(2, 4, 8, 8).relu(), parts=SMALL.parts)
    stock = exir.to_edge_transform_and_lower(
        export(case), get_transform_passes(), [XnnpackPartitioner()]
    )
    ours = et_passkit.lower(*case.build(), "xnnpack", only=[])
    assert "expand" not in operators(ours.exported_program())
    assert operators(ours.exported_program()) == operators(stock.exported_program())


def test_a_mask_of_minus_infinity_is_calibration_data():
    mask = (torch.zeros(4, 4).masked_fill(torch.ones(4, 4).triu(1) > 0, -torch.inf),)
    edge = et_passkit.lower(nn.Softmax(-1), mask, "xnnpack", quantizer="int8", calibration=[mask])
    torch.testing.assert_close(on_runtime(edge)(*mask)[0], mask[0].softmax(-1))
