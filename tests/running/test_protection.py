"""A plugin declares the annotations that other passes must not disturb."""

import pytest
import torch
from torch import nn

import et_passkit
from et_passkit.engine import Program
from et_passkit.testing import Case, trained
from support import edge_of, operators

PLUGIN = """
from et_passkit.engine import Rewrite, op_name, operand

class Fuse(Rewrite):
    anchors = ("relu",)
    def match(self, node, program):
        return node if op_name(operand(node)) == "convolution" else None
    def replace(self, node, edit):
        edit.annotate(operand(node), "acme_rectifies", True)
        edit.replace(node, operand(node))

def rectified(node, operands, value):
    return value.relu() if "acme_rectifies" in node.meta else value

@hookimpl
def post_quant_passes(context):
    return [PassSpec("acme.fuse", Fuse, before="core.fold_batch_norm", meaning=rectified, FIELDS)]
"""
PARTS = {
    "conv": lambda: nn.Conv2d(3, 4, 3),
    "other": lambda: nn.Conv2d(3, 4, 3),
    "norm": lambda: trained(nn.BatchNorm2d(4)),
}
TWO_NORMS = Case("", lambda m, x: m.norm(m.other(x)) + m.norm(m.conv(x).relu()), parts=PARTS)


@pytest.mark.parametrize("fields", ["protects='acme_rectifies'", ""], ids=["named", "by_meaning"])
def test_a_core_pass_leaves_an_annotated_node_alone_and_folds_the_rest(install, fields):
    install("acme", PLUGIN.replace("FIELDS", fields))
    plan = et_passkit.plan("acme", enable=["core.fold_batch_norm"])
    program = plan.preprocess(edge_of(TWO_NORMS).exported_program())
    assert operators(program).count("batch_norm") == 1
    assert plan.report.verdict == "verified"
    assert "has the protected annotation 'acme_rectifies'" in str(plan.report)


@pytest.mark.parametrize(("target", "norms"), [("samsung", 1), ("xnnpack", 0)])
def test_only_the_target_that_declares_a_key_protects_it(target, norms):
    program = torch.export.export(*Case("", lambda m, x: m.norm(m.conv(x)), parts=PARTS).build())
    Program(program).find({"convolution"})[0].meta["activation"] = "RELU"
    result = et_passkit.plan(target, only=["core.fold_batch_norm"]).pre_quant(program)
    assert operators(result).count("batch_norm") == norms
