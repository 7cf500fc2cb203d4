import unicodedata

import pytest
import torch
from torch import nn

import et_passkit
from et_passkit import PasskitError, PasskitWarning
from et_passkit.api.plan import schedule_of
from et_passkit.engine import Program, arguments, op_name, operand
from et_passkit.quantization.layers import layer_of
from et_passkit.quantization.overrides import Overrides
from support import HTP, SMALL, U85, compiled, lower_on_example, needs_qnn, seeded


class Wide(nn.Linear):
    pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(2))
        self.tête, self.linear = Wide(32, 32), nn.Linear(32, 32)
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.linear(self.tête(x).tanh())


@pytest.fixture(scope="module")
def program():
    return Program(torch.export.export(Model(), (torch.ones(1, 32),)))


def read(given, program):
    return Overrides.read(given, program, schedule_of(et_passkit.plan("arm")).catalog.parts)


LINEAR = ["blocks.0.0", "blocks.1.0", "linear"]


@pytest.mark.parametrize(
    ("key", "paths"),
    [
        ("blocks.1", ["blocks.1.0", "blocks.1.1"]),
        ("blocks", ["blocks.0.0", "blocks.0.1", "blocks.1.0", "blocks.1.1"]),
        ("blocks.*.0", ["blocks.0.0", "blocks.1.0"]),
        (" Blocks.0.1 ", ["blocks.0.1"]),
        (unicodedata.normalize("NFD", "TÊTE"), ["tête"]),
        ("linear", ["linear"]),
        ("Linear", LINEAR),
        ("torch.nn.Linear", LINEAR),
        ("gelu", ["blocks.0.1", "blocks.1.1"]),
        (nn.Linear, [*LINEAR, "tête"]),
    ],
)
def test_a_key_is_a_name_a_pattern_or_a_type(key, paths, program):
    overrides = read({key: "Float"}, program)
    calls = [node for node in program.nodes() if node.op == "call_function"]
    assert sorted(layer_of(node)[1] for node in calls if overrides.at(node)) == paths


def test_the_innermost_module_decides_and_there_its_name(program):
    overrides = read({"blocks.0.0": "float", nn.Linear: "a8w4", "blocks": "a16w8"}, program)
    presets = [overrides.at(node).preset for node in program.find({"linear", "gelu"})]
    assert presets == ["float", "a16w8", "a8w4", "a16w8", "a8w4", "a8w4"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"blokcs": "float"}, "no module that the model calls. Did you mean 'blocks'"),
        ({"unused": "float"}, "no module that the model calls"),
        ({nn.Conv2d: "float"}, "'Conv2d' names no module .* GELU, Linear"),
        ({"LINEAR": "float"}, "could be the module 'linear' or a type"),
        ({"linear": "auto"}, "no preset 'auto'.* int8, a16w8, a8w4, float"),
        ({nn.GELU(): "float"}, "A key of overrides is a GELU"),
        (["linear"], "overrides is a list"),
    ],
)
def test_a_wrong_override_is_refused(given, message, program):
    with pytest.raises(PasskitError, match=message):
        read(given, program)


@pytest.mark.main_version
@pytest.mark.parametrize(
    ("target", "wide", "widths"),
    [
        ("xnnpack", "int8", [255, 255, None, 255]),
        (U85, "a16w8", [255, 65534, None, 65534]),
        pytest.param(HTP, "a16w8", [255, 65535, None, 65535], marks=needs_qnn),
    ],
)
def test_each_layer_gets_its_preset_and_the_program_is_right(target, wide, widths):
    model, batches = seeded(Model, (1, 16, 32))
    plan = et_passkit.plan(target)
    overrides = {"blocks.0.0": "int8", Wide: "float"}
    edge = lower_on_example(
        model, batches[0], plan, quantizer=wide, overrides=overrides, min_sqnr_db=30
    )

    def steps(layer):
        if op_name(arguments(layer)["weight"]) != "dequantize":
            return None
        given = arguments(operand(layer))
        return given["quant_max"] - given["quant_min"]

    assert list(map(steps, Program(compiled(edge)).find({"linear"}))) == widths
    assert plan.report.accuracy.is_simulated
    assert [(c.module, c.preset, c.reason) for c in plan.report.quantization.choices] == [
        ("tête", "float", "the override 'Wide'"),
        ("blocks.0.0", "int8", "the override 'blocks.0.0'"),
    ]


def test_an_override_of_a_layer_that_was_folded_away_is_pointed_out():
    with pytest.warns(PasskitWarning, match="'norm' has no effect") as caught:
        et_passkit.measure(*SMALL.build(), "xnnpack", quantizer="int8", overrides={"norm": "float"})
    assert [w.filename for w in caught if w.category is PasskitWarning] == [__file__]


def test_overrides_need_a_preset():
    with pytest.raises(PasskitError, match="a Quantizer has none"):
        lower_on_example(*SMALL.build(), "xnnpack", quantizer=object(), overrides={"conv": "float"})
