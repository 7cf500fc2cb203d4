"""A sample of troublesome layers through each vendor's whole flow, and what is said of the rest."""

import os

import pytest
import torch
from executorch.exir import EdgeCompileConfig
from torch import nn

import et_passkit
from benchmarks import suite
from benchmarks.layers import layers
from benchmarks.survey import TARGETS, Survey
from support import lower_on_example

pytestmark = pytest.mark.main_version
LAYERS = layers()
SAMPLE = {
    "u55": "causal_attention infinite_mask_input transposed_conv_stride_3 bilinear_upsample "
    "instance_norm wide_average_pool even_kernel_same_padding",
    "u85": "cosine_attention_with_mask adaptive_max_pool max_pool_1d expanded_gate",
    "htp": "boolean_mask_input replicate_padding constant_plane padded_ceil_average_pool lstm "
    "max_pool_1d prelu_1d floored filled_padding running_sum",
}


def target_for(chip):
    if chip == "htp" and not os.environ.get("QNN_SDK_ROOT"):
        pytest.skip("no QNN SDK; make test sets one up on x86-64 Linux")
    return TARGETS[chip].target


@pytest.mark.parametrize(
    ("chip", "name"), [(chip, name) for chip, names in SAMPLE.items() for name in names.split()]
)
def test_a_layer_comes_out_whole_and_right(chip, name):
    plan = et_passkit.plan(target_for(chip))
    _, cost = et_passkit.measure(*LAYERS[name], plan, quantizer="int8")
    assert (cost.delegates, plan.report.on_cpu) == (1, [])
    assert plan.report.accuracy.is_simulated
    assert cost.sqnr_db >= 28


@pytest.mark.parametrize("chip", ["u85", "htp"])
def test_a_resize_goes_by_its_factor_and_not_by_its_sizes(chip):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=1.5, mode="bilinear"))
    inputs = (torch.randn(1, 3, 11, 11),)
    _, cost = et_passkit.measure(model, inputs, target_for(chip), quantizer="int8")
    assert (cost.delegates, cost.cpu_operators) == (1, 0) and cost.sqnr_db > 28


@pytest.mark.parametrize(
    ("chip", "name"),
    [
        ("u85", "bilinear_upsample"),
        ("u85", "wide_max_pool"),
        ("u55", "l2_by_hand"),
        ("u55", "reflect_padding"),
        ("htp", "reflect_1d"),
        ("htp", "conv3d"),
    ],
)
def test_a_layer_that_the_chip_takes_is_not_restated(chip, name):
    plan = et_passkit.plan(TARGETS[chip].target, verify=False)
    plan.pre_quant(torch.export.export(*LAYERS[name]))
    restating = {step.name for step in plan.steps if "when" in step.spec.options}
    assert "core.split_pools" in restating
    assert not restating & {record.name for record in plan.report.passes if record.changed}


class Scan(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).cummax(-1).values


@pytest.mark.parametrize(
    ("chip", "reason"),
    [
        ("u55", "Not included in BaseTOSASupportList"),
        ("htp", "has no builder for aten.cummax.default"),
    ],
)
def test_what_stays_on_the_cpu_is_named_with_its_line_and_reason(chip, reason):
    model, inputs = Scan(3, 4, 1).eval(), (torch.randn(1, 3, 8, 8),)
    plan = et_passkit.plan(target_for(chip))
    config = EdgeCompileConfig(_check_ir_validity=False)
    lower_on_example(model, inputs, plan, quantizer="int8", validation=False, compile_config=config)
    (left,) = plan.report.on_cpu
    assert left.operator == "cummax"
    assert left.location.code == "return super().forward(x).cummax(-1).values"
    assert reason in left.text
    assert f"backend: {left}" in str(plan.report)
    assert "Left on the CPU: 1" in plan.report.to_html()
    assert et_passkit.Report.from_json(plan.report.to_json()).on_cpu == [left]


class Endless(nn.Module):
    def forward(self, x):
        while True:
            pass


def test_the_suite_runs_a_sample_resumes_and_survives_a_model_that_hangs(tmp_path):
    found = suite.models()
    assert len(found) == 937
    results, hanging = tmp_path / "results.jsonl", {"endless": (Endless(), (torch.ones(1),))}
    (outcome,) = Survey(hanging, results, 1).run(["u55"], ["ours"])
    assert "no answer in 1 s" in outcome.error

    sample = {name: found[name] for name in ("avgpool3d_padding[0]", "convtranspose1d_stride[0]")}
    outcomes = list(Survey(hanging | sample, results, 300).run(["u55"], ["ours"]))
    assert [one.verdict for one in outcomes] == ["error", *["whole and right"] * 2]
    assert len(results.read_text().splitlines()) == 3
    assert "| u55 | ours | 2 | 0 | 0 | 1 | 0 |" in suite.table(outcomes)
