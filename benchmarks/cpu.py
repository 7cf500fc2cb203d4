"""Real time on this CPU, through XNNPACK: beside stock ExecuTorch, ONNX Runtime and LiteRT.

It needs ``uv pip install --group peers``. For LiteRT see ``cpu_runtimes.py``, and for the data of
the part ``quantized``, ``pretrained.py``.
"""

from __future__ import annotations

import statistics
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import et_passkit
from benchmarks import cpu_models, pretrained
from benchmarks import cpu_runtimes as runtimes
from benchmarks.timing import run_parts
from et_passkit.cli.terminal import silenced
from et_passkit.reporting.tables import format_table
from et_passkit.verification.noise import sqnr_db

_THREADS = 1, 2
_UNFOLD = "xnnpack.unfold_convolutions"
_ABLATED = {
    "whisper": ["xnnpack.plain_softmax", _UNFOLD],
    "deit": ["core.split_linear", _UNFOLD],
    "swin": ["core.split_linear", "xnnpack.slice_picks"],
    "convnext": [
        *("xnnpack.average_rows", "xnnpack.split_depthwise", _UNFOLD),
        *("xnnpack.cancel_transposes", "xnnpack.keep_channels_last"),
    ],
    "unet_block": ["xnnpack.average_planes", "xnnpack.fold_resizes"],
    "decoder_block": ["xnnpack.sink_permutes"],
}


def _pte(model: nn.Module, inputs: runtimes.Inputs, **options: Any) -> bytes:
    with silenced():
        edge = et_passkit.lower(model, inputs, "xnnpack", validation=False, **options)
        return edge.to_executorch().buffer


@torch.no_grad()
def _in_float(names: Iterable[str]) -> None:
    rows, ratios = [], {threads: list[dict[str, float]]() for threads in _THREADS}
    for name in names:
        model, inputs = cpu_models.built(name)
        programs = {"stock": _pte(model, inputs, only=[]), "ours": _pte(model, inputs)}
        with tempfile.TemporaryDirectory() as folder, silenced():
            onnx = runtimes.onnx_file(model, inputs, Path(folder))
            litert = runtimes.litert_file(model, inputs, Path(folder))
            for threads in _THREADS:
                runners = runtimes.on_executorch(programs, threads)
                runners |= {"litert": runtimes.on_litert(litert, threads)} if litert else {}
                runners["onnx"] = runtimes.on_onnx_runtime(onnx, threads)
                for run in runners.values():
                    torch.testing.assert_close(run(inputs), model(*inputs), rtol=1e-3, atol=1e-3)
                times = runtimes.milliseconds(runners, inputs)
                ratios[threads].append({key: own / times["onnx"] for key, own in times.items()})
                rows.append(
                    (name, str(threads), f"{times['onnx']:.2f}", *_cells(ratios[threads][-1]))
                )
    for threads, own in ratios.items():
        shared = set.intersection(*map(set, own))
        means = {key: statistics.geometric_mean(one[key] for one in own) for key in shared}
        rows.append(("geometric mean", str(threads), "", *_cells(means)))
    rows.sort(key=lambda row: row[1])
    print(
        format_table(("", "threads", "ONNX Runtime, ms", "stock", "LiteRT", "ours"), rows),
        flush=True,
    )


def _cells(ratios: dict[str, float]) -> list[str]:
    return [f"{ratios[key]:.2f}" if key in ratios else "" for key in ("stock", "litert", "ours")]


def headline() -> None:
    _in_float(cpu_models.HEADLINE)


def others() -> None:
    _in_float(cpu_models.OTHERS)


def passes() -> None:
    """The time without one pass, as a ratio to the time with all, on one thread."""
    rows = []
    for model_name, names in _ABLATED.items():
        model, inputs = cpu_models.built(model_name)
        programs = {name: _pte(model, inputs, disable=[name]) for name in names}
        runners = runtimes.on_executorch({"": _pte(model, inputs), **programs}, 1)
        times = runtimes.milliseconds(runners, inputs)
        rows += [(name, model_name, f"{times[name] / times['']:.2f}") for name in names]
    print(format_table(("without", "model", "time"), rows), flush=True)


def profiles() -> None:
    """The largest shares of the time, by the operators of each module."""
    rows = []
    for name, only in (("convnext", None), ("mobilenet_v3", None), ("unet_block", [])):
        with silenced():
            edge, _ = et_passkit.measure(*cpu_models.built(name), "xnnpack", only=only)
        shares: Any = Counter()
        total = sum(row.estimate for row in edge.report.profile)
        for row in edge.report.profile:
            shares[" ".join(row.operators)] += row.estimate / total
        flow = "ours" if only is None else "stock"
        rows += [(name, flow, f"{share:.0%}", kind) for kind, share in shares.most_common(6)]
    print(format_table(("", "", "share", "operators"), rows), flush=True)


@torch.no_grad()
def quantized() -> None:
    """Pretrained models, on inputs that calibration never saw."""
    rows = []
    for name, preset in (
        *(("resnet18", "int8"), ("minilm-6", "int8"), ("minilm-6", "dynamic-w8")),
        *(("dinov2-12", "dynamic-w8"), ("whisper-4", "dynamic-w8")),
    ):
        task = pretrained.TASKS[name]()
        inputs, data = task.inputs[0], task.calibration if preset == "int8" else None
        options = {"quantizer": preset, "calibration": data}
        programs = {"stock": _pte(task.model, inputs, only=[], **options)}
        programs["ours"] = _pte(task.model, inputs, **options)
        with tempfile.TemporaryDirectory() as folder, silenced():
            floats = runtimes.onnx_file(task.model, inputs, Path(folder))
            onnx, times = runtimes.quantized_onnx_file(floats, data), []
            for threads in _THREADS:
                runners = runtimes.on_executorch(programs, threads)
                runners["ONNX Runtime"] = runtimes.on_onnx_runtime(onnx, threads)
                times.append(runtimes.milliseconds(runners, inputs))
        expected = [task.model(*batch) for batch in task.tests]
        for key, run in runners.items():
            actual = [run(batch).clone() for batch in task.tests]
            got, best = (task.score(expected, own) for own in (actual, expected))
            score = f"{task.metric} {got:.3f} ({best:.3f})"
            decibels = f"{sqnr_db(torch.cat(expected), torch.cat(actual)):.1f}"
            rows.append((name, preset, key, *(f"{own[key]:.2f}" for own in times), decibels, score))
    header = "", "preset", "", "ms, 1 thread", "ms, 2 threads", "SQNR", "task (in float)"
    print(format_table(header, rows), flush=True)


if __name__ == "__main__":
    run_parts(headline, others, passes, profiles, quantized)
