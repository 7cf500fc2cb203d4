"""Each preset, through its vendor's quantizer, compiler and simulator."""

import pytest
import torch
from torch import nn

import et_passkit
from benchmarks.quantized import quantized
from et_passkit import PasskitError, Preset
from et_passkit.api.plan import schedule_of
from et_passkit.calibration.rounding import Rounder
from et_passkit.calibration.statistics import Gram, Watch, gather
from et_passkit.calibration.weights import weights_of
from et_passkit.engine import Program, arguments
from et_passkit.verification.noise import sqnr_db
from support import (
    HTP,
    U55,
    U85,
    OutlierBlock,
    compiled,
    lower_on_example,
    needs_qnn,
    operators,
    seeded,
    snapshot,
)

pytestmark = pytest.mark.main_version


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))


def lower(model, batches, target, quantizer, **options):
    plan = et_passkit.plan(target, **options)
    data = {"calibration": batches[:-2], "min_sqnr_db": -100}
    edge, cost = et_passkit.measure(model, batches[0], plan, quantizer=quantizer, **data)
    assert plan.report.accuracy.is_simulated
    with et_passkit.simulator(edge) as run:
        return edge, cost, sqnr_db(model(*batches[-1]), run(*batches[-1]))


@pytest.mark.parametrize("target", [U85, pytest.param(HTP, marks=needs_qnn)])
def test_a16w8_keeps_a_transformer_with_outliers_whole(target):
    model, batches = seeded(OutlierBlock, (1, 16, 32))
    before = snapshot(model)
    _, cost, unseen_db = lower(model, batches, target, " A16W8")
    assert (cost.delegates, cost.cpu_operators) == (1, 0)
    assert unseen_db > 35
    assert snapshot(model) == before


def test_without_its_pass_a_16_bit_layer_norm_loses_the_rows_beside_an_outlier():
    block, batches = seeded(OutlierBlock, (1, 16, 32))
    batches = [(x + block.planted,) for (x,) in batches]
    assert lower(block.norm, batches, U85, "a16w8", disable=["arm.wide_layer_norm"])[2] < 20


def test_a_16_bit_softmax_needs_its_pass_where_rows_are_both_flat_and_peaked():
    _, batches = seeded(nn.Identity, (1, 16, 200))
    batches = [(x * torch.logspace(-2, 1.5, 16)[:, None],) for (x,) in batches]
    figures = [
        lower(nn.Softmax(-1), batches, U85, "a16w8", disable=off)[2]
        for off in ([], ["arm.wide_softmax"])
    ]
    assert figures[0] > 45 and figures[1] < 30


@pytest.mark.parametrize(
    ("target", "preset", "largest_code", "least_db"),
    [
        (U55, "a8w4", 7, 18),
        (U55, "a16w8", 127, 42),
        ("xnnpack", "dynamic-w8", 127, 35),
        ("xnnpack", "dynamic-w4", 7, 18),
        *(
            pytest.param(HTP, *case, marks=needs_qnn)
            for case in [("a16w4", 7, 18), ("a8w4", 7, 18), ("w8", 127, 42), ("fp16", None, 55)]
        ),
    ],
)
def test_a_preset_has_the_weights_that_it_names(target, preset, largest_code, least_db):
    edge, cost, unseen_db = lower(*seeded(mlp, (16, 32)), target, preset)
    weights = [
        n for n in Program(compiled(edge)).find({"dequantize"}) if "channel" in str(n.target)
    ]
    limits = {arguments(n)["quant_max"] for n in weights if arguments(n)["dtype"] == torch.int8}
    assert limits == {largest_code} - {None}
    assert cost.cpu_operators == 0
    assert unseen_db > least_db


@pytest.mark.parametrize(
    ("target", "preset"), [("xnnpack", "embedding"), pytest.param(HTP, "a16w8e8", marks=needs_qnn)]
)
def test_an_embedding_table_takes_one_byte_a_value(target, preset):
    model, _ = seeded(lambda: nn.Sequential(nn.Embedding(8000, 32), nn.Linear(32, 8)), 1)
    batches = [(torch.randint(8000, (1, 64)),) for _ in range(8)]
    edge, _, unseen_db = lower(model, batches, target, preset)
    assert "dequantize" not in operators(edge.exported_program())
    assert len(edge.to_executorch().buffer) < 1.6 * 8000 * 32
    assert unseen_db > 35


def test_int8_is_the_vendors_own_quantizer():
    from executorch.backends.arm.ethosu import EthosUCompileSpec
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config

    own = EthosUQuantizer(EthosUCompileSpec("ethos-u55-128"))
    own.set_global(get_symmetric_quantization_config(is_per_channel=True))
    model, batches = seeded(mlp, (16, 32))
    edges = (lower_on_example(model, batches[0], U55, quantizer=q) for q in ("int8", own))
    assert len({edge.to_executorch().buffer for edge in edges}) == 1


def test_16_bits_leave_room_for_larger_inputs_and_for_the_bias_of_a_dead_channel():
    model, batches = seeded(lambda: nn.Linear(32, 32), (16, 32))
    model.weight.data[0] *= 1e-6
    model.bias.data[0] = 3
    batches = [(0.05 * x,) for (x,) in batches]
    batches[-1] = (1.4 * batches[0][0],)
    assert lower(model, batches, U85, "a16w8")[2] > 55


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(200, 8), (64, 200)),
        (lambda: nn.Conv1d(8, 8, 3, padding="same", dilation=2), (2, 8, 64)),
        (lambda: nn.Conv2d(8, 8, (3, 2), stride=2, padding=1, groups=2), (2, 8, 16, 16)),
    ],
)
def test_compensation_beats_the_nearest_level_where_inputs_go_together(layer, shape):
    model, batches = seeded(layer, shape)
    batches = [(x.cumsum(-1).cumsum(-2),) for (x,) in batches]
    unfolded = quantized(model, batches[0], "xnnpack", calibration=batches).unfolded
    (weight,) = weights_of(unfolded)
    figures = []
    for seen in (batches[:-1], []):
        gather(unfolded, [Watch({weight.layer: (gram := Gram())})], seen, {})
        rounded = Rounder(gram).round(weight, weight.steps * 127 / 7)
        actual = torch.func.functional_call(model, {"weight": rounded.values}, batches[-1])
        figures.append(sqnr_db(model(*batches[-1]), actual))
    assert figures[0] > figures[1] + 3


@pytest.mark.parametrize(
    ("options", "is_added"),
    [
        ({}, True),
        ({"only": ["core.fold_batch_norm"]}, True),
        ({"disable": "ARM.wide_softmax"}, False),
        ({"only": []}, False),
    ],
)
def test_a_presets_passes_join_any_plan_but_stocks(options, is_added):
    plan = et_passkit.plan(U85, **options)
    wider = schedule_of(plan).adding([Preset("a", "", passes="arm.wide_softmax")])
    assert ("arm.wide_softmax" in [step.name for step in wider.steps]) == is_added
    assert "arm.wide_softmax" not in [step.name for step in plan.steps]


def test_an_unknown_preset_gets_the_targets_list():
    model, batches = seeded(mlp, (16, 32))
    with pytest.raises(
        PasskitError, match=r"Did you mean 'a16w8'.* int8, a16w8, a8w4, float, auto"
    ):
        lower_on_example(model, batches[0], U55, quantizer="a16")
    with pytest.raises(PasskitError, match="cannot be called 'auto'"):
        Preset("Auto", "")


def test_a_plugin_with_only_a_quantizer_keeps_int8_and_auto(install):
    source = """
        from et_passkit import Toolchain

        class Acme(Toolchain):
            def quantizer(self):
                from et_passkit.builtin.xnnpack.toolchain.presets import int8
                return int8(self.context, lambda node: True)

        @hookimpl
        def declare_target(context):
            return Target(toolchain=Acme)
    """
    install("acme", source)
    model, batches = seeded(mlp, (16, 32))
    edge = et_passkit.lower(
        model, batches[0], "acme", quantizer="auto", calibration=batches, min_sqnr_db=20
    )
    assert "quantize" in operators(edge.exported_program())
    with pytest.raises(PasskitError, match="cannot choose a preset for each layer"):
        lower_on_example(model, batches[0], "acme", quantizer="int8", overrides={"0": "float"})
