"""One model on ExecuTorch, ONNX Runtime and LiteRT, each as a function of its tensors.

LiteRT's converter needs an older torch, so LITERT_PYTHON names the interpreter of an environment
with litert-torch, and with the same timm and transformers as this one.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from et_passkit.accuracy.runtime import loaded_program
from et_passkit.builtin.xnnpack import patches

Inputs = tuple[Tensor, ...]
Runner = Callable[[Inputs], Tensor]
_TO_LITERT = """
import sys, torch, litert_torch
litert_torch.convert(*torch.load(sys.argv[1], weights_only=False)).export(sys.argv[2])
"""


def on_executorch(programs: Mapping[str, bytes], threads: int) -> dict[str, Runner]:
    """All programs of a process share its threads, so those loaded earlier must not run again."""
    patches.SET_THREADS.load()(threads)

    def runner(pte: bytes) -> Runner:
        method = (program := loaded_program(pte)).load_method("forward")
        return lambda inputs, _keep_alive=program: method.execute(inputs)[0]  # type: ignore[misc]

    return {name: runner(pte) for name, pte in programs.items()}


def onnx_file(model: nn.Module, inputs: Inputs, folder: Path) -> Path:
    torch.onnx.export(
        model, inputs, file := folder / "model.onnx", verbose=False, external_data=False
    )
    return file


def quantized_onnx_file(floats: Path, calibration: Sequence[Inputs] | None) -> Path:
    """By ONNX Runtime's recipe, with a scale for each channel. Dynamic if there are no data."""
    import onnx
    from onnxruntime import quantization

    prepared, file = floats.with_stem("prepared"), floats.with_stem("quantized")
    quantization.quant_pre_process(floats, prepared, skip_symbolic_shape=True)
    if calibration is None:
        quantization.quantize_dynamic(prepared, file, ["MatMul", "Gemm"], per_channel=True)
        return file
    names = [port.name for port in onnx.load(prepared).graph.input]
    feeds = (_feed(names, inputs) for inputs in calibration)
    reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
    layers, codes = ["Conv", "MatMul", "Gemm", "Add", "Relu", "MaxPool"], quantization.QuantType
    quantization.quantize_static(
        prepared, file, reader, per_channel=True, activation_type=codes.QUInt8,
        op_types_to_quantize=layers if len(names) == 1 else layers[:3],
    )  # fmt: skip
    return file


def on_onnx_runtime(file: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.add_session_config_entry("session.force_spinning_stop", "1")  # It would hold a core.
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda inputs: torch.from_numpy(session.run(None, _feed(names, inputs))[0])


def litert_file(model: nn.Module, inputs: Inputs, folder: Path) -> Path | None:
    """None without the converter, or if that fails."""
    if not (python := os.environ.get("LITERT_PYTHON")):
        return None
    saved, file = folder / "model.pt", folder / "model.tflite"
    try:
        torch.save((model, inputs), saved)
    except RuntimeError:  # A parametrized module cannot be pickled.
        return None
    subprocess.run([python, "-c", _TO_LITERT, saved, file], capture_output=True, timeout=900)
    return file if file.exists() else None


def on_litert(file: Path, threads: int) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(str(file), num_threads=threads).get_signature_runner()
    ports = dict(sorted(run.get_input_details().items()))

    def call(inputs: Inputs) -> Tensor:
        feed = {
            name: x.astype(ports[name]["dtype"], copy=False)
            for name, x in _feed([*ports], inputs).items()
        }
        return torch.from_numpy(next(iter(run(**feed).values())))

    return call


def milliseconds(
    runners: Mapping[str, Runner], inputs: Inputs, rounds: int = 40
) -> dict[str, float]:
    """The lower quartile of each. They take turns, so that a busy machine slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(0.01)  # Until the threads of the last one have stopped spinning.
            run(inputs)
            run(inputs)
            started = time.perf_counter()
            run(inputs)
            times[name].append(1000 * (time.perf_counter() - started))
    return {name: statistics.quantiles(own)[0] for name, own in times.items()}


def _feed(names: Sequence[str], inputs: Inputs) -> dict[str, Any]:
    return {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
