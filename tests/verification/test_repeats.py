"""In a deep model, only the example runs through the blocks that repeat."""

import pytest
import torch
from torch import nn

from et_passkit import PassSpec, VerificationError
from et_passkit.testing import plan_of
from et_passkit.verification import repeats

aten = torch.ops.aten


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).relu() * 0.5
        return x


@pytest.fixture(autouse=True)
def any_model_is_deep(monkeypatch):
    monkeypatch.setattr(repeats, "_FEWEST_NODES", 1)


def verdict_on(ceiling):
    """Each ReLU becomes a clamp, whose ceiling goes by its block."""

    def run(module):
        for block, node in enumerate(
            module.graph.find_nodes(op="call_function", target=aten.relu.default)
        ):
            node.target, node.args = aten.clamp.default, (node.args[0], 0.0, ceiling(block))

    torch.manual_seed(0)
    plan = plan_of(PassSpec("acme.clamp", lambda: run), stage="pre_quant")
    plan.pre_quant(torch.export.export(Deep(), (torch.randn(4, 8),)))
    return plan.report.passes[0].verdict


def test_the_verdict_counts_the_repeats():
    detail = verdict_on(lambda block: None).detail
    assert "4 repeated blocks ran on the example alone" in detail and "not run" not in detail


@pytest.mark.parametrize("wrong", [range(6), [4]], ids=["everywhere", "in one late block"])
def test_a_fault_that_the_example_does_not_show_is_still_found(wrong):
    with pytest.raises(VerificationError, match="large inputs"):
        verdict_on(lambda block: 12.0 if block in wrong else None)
