"""`core.share_weight_scales`, through Arm's quantizer and Vela."""

import torch
from torch import nn

import et_passkit
from support import U55, U85, seeded

NAME = "core.share_weight_scales"


def trained_on_one_scale():
    """As a model that comes from TFLite has them: the small channels lose nothing by sharing."""
    layer = nn.Linear(128, 128)
    codes = (12 * torch.randn(128, 128)).round()
    codes[0, 0] = 127
    layer.weight.data = codes / 1024
    return layer


def with_small_channels(factor):
    layer = nn.Linear(128, 128)
    layer.weight.data[1:] /= factor
    return layer


def measured(make, shape=(4, 128), **options):
    model, batches = seeded(make, shape, 16)
    plan, data = et_passkit.plan(U55, **options), {"calibration": batches[:8]}
    _, cost = et_passkit.measure(
        model, batches[0], plan, quantizer="int8", validation=batches[8:], **data
    )
    return cost, [r for r in plan.report.passes if r.name == NAME and not r.is_idle]


def test_one_scale_saves_cycles_and_costs_no_accuracy():
    cost, (record,) = measured(trained_on_one_scale)
    without, _ = measured(trained_on_one_scale, disable=[NAME])
    assert (record.rewrites, record.verdict.status) == (1, "verified")
    assert cost.estimate < 0.9 * without.estimate
    assert cost.sqnr_db > without.sqnr_db - 0.1


def test_a_layer_with_one_huge_weight_keeps_its_scales():
    def make():
        layer = with_small_channels(1)
        layer.weight.data[0, 0] = 0.5
        return layer

    _, (record,) = measured(make)
    assert not record.changed
    assert "to the layer's noise" in record.remarks[0].text


class Pooled(nn.Module):
    """A mean over rows removes the noise of rounding results, and keeps the weights' errors."""

    def __init__(self):
        super().__init__()
        self.layer = with_small_channels(3)
        self.layer.bias.data[0] = 16  # It makes the result's steps coarse.

    def forward(self, x):
        return self.layer(x + 1)[:, 1:].mean(0)


def test_errors_that_add_up_in_a_pool_are_seen_at_the_output():
    _, (record,) = measured(Pooled, (256, 128))
    assert not record.changed
    assert "the outputs would lose" in record.remarks[0].text


def test_it_is_on_only_where_the_chip_waits_for_weights():
    assert measured(trained_on_one_scale, (512, 128))[1] == []
    assert NAME not in {step.name for step in et_passkit.plan(U85).steps}


def test_without_verification_the_record_claims_none():
    _, (record,) = measured(trained_on_one_scale, verify=False)
    assert (record.rewrites, record.verdict.status) == (1, "unchecked")
