"""Buffers start right, and methods share those that the model shares."""

import pytest
import torch
from executorch.runtime import Runtime
from torch import nn

import et_passkit
from et_passkit.accuracy import runtime
from et_passkit.testing import Case
from et_passkit.verification.noise import sqnr_db

X = (torch.ones(4),)


def method(forward, **buffers):
    parts = {name: lambda item=item: item for name, item in buffers.items()}
    return Case("", forward, parts=parts | {"layer": lambda: nn.Linear(4, 4)}).build()[0]


def adding(total):
    return method(lambda m, x: m.total.add_(x) * 2, total=total)


@pytest.mark.parametrize("start", [0.0, 3.0])
def test_the_file_holds_each_buffer_s_first_value(start):
    built = et_passkit.lower(adding(torch.full((4,), start)), X, "xnnpack").to_executorch()
    values = (value.val for value in built.executorch_program.execution_plan[0].values)
    assert sum(bool(getattr(v, "allocation_info", None) and v.data_buffer_idx) for v in values) == 1


@pytest.mark.parametrize("quantizer", [None, "dynamic-w8"])
def test_methods_share_a_buffer_under_any_name_and_no_other(quantizer):
    total = torch.full((4,), 3.0)
    models = {
        "add": adding(total),
        "read": method(lambda m, x: m.kept * 2 + x, kept=total),
        "apart": adding(total.clone()),
    }
    edge = et_passkit.lower(models, dict.fromkeys(models, X), "xnnpack", quantizer=quantizer)
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    for name in ("add", "apart", "read", "add", "read"):  # Each is loaded when it is first needed.
        (found,) = program.load_method(name).execute(X)
        torch.testing.assert_close(found, models[name](*X))


def test_a_method_is_calibrated_and_measured_on_the_state_that_those_before_it_left():
    total = torch.zeros(4)
    models = {"add": adding(total), "read": method(lambda m, x: m.layer(m.total + x), total=total)}
    data = {"quantizer": "int8", "calibration": {"add": [X] * 20, "read": [X]}}
    edge = et_passkit.lower(models, dict.fromkeys(models, X), "xnnpack", **data)
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    assert not total.any() and edge.report.methods["read"].accuracy.sqnr_db > 30
    for name in ["add"] * 20 + ["read"]:
        (found,), expected = program.load_method(name).execute(X), models[name](*X)
    assert sqnr_db(expected.detach(), found) > 30


def test_the_check_runs_the_methods_in_one_file(monkeypatch):
    """So it fails if the first method's work does not reach the second."""
    total, load = torch.zeros(4), runtime.load
    models = {"add": adding(total), "read": method(lambda m, x: m.total * 9 + x, total=total)}
    et_passkit.lower(models, dict.fromkeys(models, X), "xnnpack")
    monkeypatch.setattr(runtime, "load", lambda pte, name, earlier: load(pte, name))
    with pytest.raises(et_passkit.AccuracyError, match="In the method read"):
        et_passkit.lower(models, dict.fromkeys(models, X), "xnnpack")
