"""Several methods in one program, and several partitioners for one method."""

import pytest
import torch
from executorch.devtools import parse_etrecord
from executorch.runtime import Runtime
from torch import nn

import et_passkit
from et_passkit import PasskitError, Report
from et_passkit.engine import Program
from et_passkit.verification.noise import sqnr_db
from support import HTP, U55, needs_qnn, operators, seeded


def codec():
    torch.manual_seed(0)
    models = {"encode": nn.Linear(16, 8).eval(), "decode": nn.Linear(8, 16).eval()}
    return models, {"encode": (torch.randn(4, 16),), "decode": (torch.randn(4, 8),)}


def test_methods_and_constants_load_on_the_runtime():
    models, inputs = codec()
    edge = et_passkit.lower(models, inputs, "xnnpack", constant_methods={"rate": 16000})
    program = Runtime.get().load_program(et_passkit.to_executorch(edge).buffer)
    assert program.load_method("rate").execute([]) == [16000]
    for name, model in models.items():
        (found,) = program.load_method(name).execute(inputs[name])
        torch.testing.assert_close(found, model(*inputs[name]))


def test_one_method_keeps_its_constants_and_its_etrecord(tmp_path):
    model, inputs = (part["encode"] for part in codec())
    options = {"constant_methods": {"rate": 8}, "generate_etrecord": True}
    built = et_passkit.to_executorch(et_passkit.lower(model, inputs, "xnnpack", **options))
    assert Runtime.get().load_program(built.buffer).method_names == {"forward", "rate"}
    built.get_etrecord().save(file := str(tmp_path / "record.bin"))
    assert parse_etrecord(file).edge_dialect_program is not None


@pytest.mark.parametrize(
    "target", [U55, pytest.param(HTP, marks=[needs_qnn, pytest.mark.main_version])]
)
def test_each_method_has_its_own_data_and_report(target):
    models, inputs = codec()
    wide, plan = 10 * inputs["decode"][0], et_passkit.plan(target)
    options = {"quantizer": "int8", "calibration": {"decode": [(wide,)]}, "quantized_io": True}
    edge, cost = et_passkit.measure(models, inputs, plan, **options)
    own = Report.from_json(plan.report.to_json()).methods
    assert own["decode"].io.inputs[0].scale > 5 * own["encode"].io.inputs[0].scale
    assert (cost.delegates, cost.estimate) == (2, sum(r.cost.estimate for r in own.values()))
    assert all(report.accuracy.is_simulated for report in own.values())
    with et_passkit.simulator(edge, "decode") as decode:
        assert sqnr_db(models["decode"](wide), decode(wide)) > 30
    et_passkit.to_executorch(edge)
    assert "MODEL_DECODE_INPUT0_SCALE" in plan.report.to_header()
    assert "method decode" in str(plan.report) and "decode" in plan.report.to_html()
    with pytest.raises(PasskitError, match="one of decode, encode"):
        et_passkit.simulator(edge)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": (torch.ones(1),)}, "inputs is a dictionary whose keys are encode, decode"),
        ({"inputs": {"Encode": ()}}, "Did you mean 'encode'"),
        ({"inputs": {}}, "In the method encode: A module needs example inputs"),
        ({"constant_methods": {"decode": 1}}, "decode is both a method and a constant"),
        ({"calibration": [()]}, "calibration is a dictionary"),
    ],
)
def test_a_wrong_request_names_the_methods(change, message):
    models, inputs = codec()
    with pytest.raises(PasskitError, match=message):
        et_passkit.lower(models, target="xnnpack", **{"inputs": inputs} | change)


@pytest.mark.main_version
@pytest.mark.parametrize(
    ("target", "backend", "options"),
    [
        (U55, "EthosUBackend", {"quantizer": "int8", "overrides": {"2": "float"}}),
        pytest.param(
            HTP,
            "QnnBackend",
            {"target_options": {"skip_operators": ["aten.sigmoid.default"]}},
            marks=needs_qnn,
        ),
    ],
)
def test_a_second_partitioner_takes_only_what_the_first_leaves(target, backend, options):
    """In one call of ExecuTorch's, XNNPACK would decompose the first two layers."""
    layers = lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Sigmoid())  # noqa: E731
    model, (inputs,) = seeded(layers, (4, 8), 1)
    alone, _ = et_passkit.measure(model, inputs, target, **options)
    edge, cost = et_passkit.measure(model, inputs, [target, "xnnpack"], **options)
    (expected,), found = (Program(e.exported_program()).module.children() for e in (alone, edge))
    delegates = {delegate.backend_id: delegate for delegate in found}
    assert delegates.keys() == {backend, "XnnpackBackend"}
    assert operators(delegates[backend].original_module) == operators(expected.original_module)
    assert cost.cpu_operators == 0 and cost.sqnr_db > 30
