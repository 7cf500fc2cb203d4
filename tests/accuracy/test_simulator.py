"""`simulator`, on the real runtime and reference model, and with tools that misbehave."""

import os
import select
import sys
import time
from collections import namedtuple

import pytest
import torch
from executorch import exir
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner, backend
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import et_passkit
from benchmarks.quantized import quantized
from et_passkit import PasskitError, lower, simulator
from et_passkit.accuracy.isolation import ToolError, Worker, isolated
from et_passkit.verification.noise import sqnr_db
from support import U55, lower_on_example

Pair = namedtuple("Pair", "first second")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", torch.ones(4))

    def forward(self, parts, times, *, gain, seen):
        self.total.add_(parts["x"].sum(0))
        seen.add_(1)
        y = self.linear(parts["x"]) * gain * times
        return {"pair": Pair(y, y.argmax(-1)), "total": self.total + 0}


class Split(nn.Module):
    """The U55 has no sort, so that stays on the CPU, between two delegates."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)

    def forward(self, x):
        y = self.first(x).relu()
        return self.second(y.topk(5, -1).values), y


@pytest.fixture(scope="module")
def convolution():
    torch.manual_seed(0)
    model, x = nn.Conv2d(3, 8, 3).eval(), torch.randn(1, 3, 8, 8)
    return model, x, lower_on_example(model, (x,), U55, quantizer="int8", validation=False)


def test_it_is_called_like_the_model_and_keeps_its_state():
    model, x = Nested().eval(), torch.randn(2, 4)
    keywords = lambda: {"gain": torch.tensor(2.0), "seen": torch.zeros(1)}  # noqa: E731
    edge = lower(torch.export.export(model, ({"x": x}, 3), keywords()), None, "xnnpack")
    edge.to_executorch()
    run, ours, theirs = simulator(edge), keywords(), keywords()
    for _ in range(3):
        actual = run({"x": x}, 3, seen=ours["seen"], gain=ours["gain"])
        torch.testing.assert_close(actual, model({"x": x}, 3, **theirs))
    assert isinstance(actual["pair"], Pair)
    assert ours["seen"] == 3
    assert (run.ran_on, run.is_simulated) == ("the ExecuTorch runtime", True)


def test_dynamic_sizes_and_strided_inputs_run():
    model, sizes = nn.Linear(4, 3), ({0: torch.export.Dim("n", max=9)},)
    run = simulator(lower(model, (torch.randn(2, 4),), "xnnpack", dynamic_shapes=sizes))
    x = torch.randn(4, 7).t()
    torch.testing.assert_close(run(x), model(x))


def test_wrong_calls_are_refused(convolution):
    _, x, edge = convolution
    run = simulator(edge)
    with pytest.raises(PasskitError, match=r"input 0 must be torch.float32 of shape \[1, 3, 8, 8"):
        run(x[..., :4])
    with pytest.raises(PasskitError, match="1 positional inputs"):
        run(x, x)
    with pytest.raises(PasskitError, match="takes what lower returns, not a bytes"):
        simulator(b"")
    assert run(x).shape == (1, 8, 6, 6)


def test_the_reference_model_and_the_runtime_share_a_program():
    torch.manual_seed(0)
    model, x = Split().eval(), torch.randn(1, 3, 10, 10)
    edge, cost = et_passkit.measure(model, (x,), U55, quantizer="int8")
    assert cost.delegates == 2 and cost.cpu_operators
    run = simulator(edge)
    assert run.ran_on == "the TOSA reference model and the ExecuTorch runtime"
    assert 25 < min(map(sqnr_db, model(x), run(x))) == pytest.approx(cost.sqnr_db)


def test_two_backends_share_a_program_with_state():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.npu, self.host = nn.Conv2d(3, 8, 3), nn.Linear(6, 6)
            self.register_buffer("last", torch.zeros(1, 3, 8, 8))

        def forward(self, x):
            y = self.host(self.npu(x - self.last))
            self.last.copy_(x * 0.1 * y.mean().tanh())
            return y

    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config

    quantizer = EthosUQuantizer(EthosUCompileSpec("ethos-u55-128"))
    quantizer.set_module_name("npu", get_symmetric_quantization_config())
    torch.manual_seed(0)
    model, x = Mixed().eval(), torch.randn(1, 3, 8, 8)
    edge = lower_on_example(model, (x,), U55, quantizer=quantizer).to_backend(XnnpackPartitioner())
    backends = {
        getattr(m, "backend_id", None) for m in edge.exported_program().graph_module.modules()
    }
    assert backends >= {"EthosUBackend", "XnnpackBackend"}
    run = simulator(edge)
    assert run.ran_on == "the TOSA reference model and the ExecuTorch runtime"
    results = [(model(x), run(x)) for _ in range(2)]
    assert min(sqnr_db(*pair) for pair in results) > 30
    assert not torch.equal(results[0][1], results[1][1])


def test_channels_last_inputs_and_outputs_are_converted(convolution):
    model, x, edge = convolution
    other = lower_on_example(model, (x,), U55, quantizer="int8", enable=["arm.channels_last_io"])
    torch.testing.assert_close(simulator(other)(x), simulator(edge)(x))


def test_the_result_of_the_drop_in_runs_too(convolution):
    model, x, _ = convolution
    program = quantized(model, (x,), U55, only=[]).program
    partitioner = [
        et_passkit.WithPasses(EthosUPartitioner(EthosUCompileSpec("ethos-u55-128")), only=[])
    ]
    run = simulator(et_passkit.to_edge_transform_and_lower(program, partitioner=partitioner))
    assert "TOSA" in run.ran_on and sqnr_db(model(x), run(x)) > 30
    with pytest.raises(PasskitError, match="nothing here runs EthosUBackend"):
        simulator(exir.to_edge_transform_and_lower(program, partitioner=partitioner))


def test_vela_is_called_once_and_as_without_us(convolution, monkeypatch):
    calls, vela = [], backend.vela_compile
    monkeypatch.setattr(backend, "vela_compile", lambda *a, **k: calls.append(k) or vela(*a, **k))
    model, x, _ = convolution
    lower_on_example(model, (x,), U55, quantizer="int8")
    assert [call["intermediate_path"] for call in calls] == [None]


def test_without_the_emulator_the_quantized_graph_runs_and_says_so(convolution, monkeypatch):
    model, x, edge = convolution
    monkeypatch.setitem(sys.modules, "tosa_reference_model", None)
    run = simulator(edge)
    assert not run.is_simulated
    assert "PyTorch, as the quantized graph" in run.ran_on and "not installed" in run.ran_on
    assert 30 < sqnr_db(model(x), run(x)) < 60
    with pytest.raises(PasskitError, match="min_sqnr_db cannot be judged"):
        lower_on_example(model, (x,), U55, quantizer="int8", min_sqnr_db=20)


def test_a_tool_that_aborts_leaves_the_process_and_refuses_the_result(convolution, monkeypatch):
    def abort(*_):
        os.write(2, b"REQUIRE failed")
        os.abort()

    model, x, edge = convolution
    monkeypatch.setattr("tosa_reference_model.run", abort)
    with pytest.raises(PasskitError, match=r"TOSA reference model.*SIGABRT.*REQUIRE failed"):
        simulator(edge)(x)
    with pytest.raises(et_passkit.AccuracyError, match="SIGABRT") as caught:
        lower_on_example(model, (x,), U55, quantizer="int8")
    assert caught.value.report.accuracy is None and "SIGABRT" in caught.value.report.unmeasured


def test_a_tool_that_hangs_is_stopped_and_none_is_left_behind():
    with pytest.raises(ToolError, match=r"no answer in 0\.2 s"):
        isolated(lambda: time.sleep(60), 0.2)
    worker = Worker(os.getpid)
    child = worker()
    del worker
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


def test_a_busy_tool_does_not_outlive_a_killed_caller():
    ours, theirs = os.pipe()

    def caller():
        Worker(lambda: (os.write(theirs, b"started"), time.sleep(600)))()

    with pytest.raises(ToolError, match="no answer"):
        isolated(caller, 2)
    os.close(theirs)
    assert os.read(ours, 99) == b"started"
    assert select.select([ours], [], [], 30)[0] and os.read(ours, 99) == b""
