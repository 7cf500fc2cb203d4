"""Pretrained classifiers in int8: stock, ours, and NNCF's post-training quantization as the peer.

make bench NAME=classifiers ARGS="--models mobilenet_v3_small --flows xnnpack"

It needs IMAGES, as ``pretrained.py`` says.
"""

from __future__ import annotations

import argparse
import importlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import timm
import torch
from torch import Tensor

import et_passkit
from benchmarks.pretrained import CALIBRATION, VALIDATION, Batches, photographs
from et_passkit.cli.terminal import silenced
from et_passkit.lowering.lowered import history_of
from et_passkit.reporting.tables import format_table

MODELS = {
    "mobilenet_v3_small": "mobilenetv3_small_100.lamb_in1k",
    "mobilenet_v3_large": "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "efficientnet_lite0": "efficientnet_lite0.ra_in1k",
    "mobilenet_v2": "mobilenetv2_100.ra_in1k",
    "resnet18": "resnet18.a1_in1k",
}
TARGETS = {"u55": "arm:ethos-u55-128", "xnnpack": "xnnpack", "htp": "qualcomm:sm8650"}
REMEDIES = ["core.equalize_channels", "core.fit_ranges", "core.correct_biases"]
_CHOICES: dict[str, dict[str, Any]] = {
    "stock": {"only": []},
    "no remedies": {"disable": REMEDIES},
    "ours": {},
}
_SIZE, _PHOTOGRAPHS = 160, 1000

Run = tuple[str, Callable[[Tensor], Tensor], list[str]]
"""A flow's name, its result as a function, and the seconds, cycles and SRAM."""


def lowered(model: torch.nn.Module, calibration: Batches, flow: str) -> Iterator[Run]:
    """Only XNNPACK's runtime is quick enough for all photographs. Elsewhere PyTorch stands in."""
    for label, choices in _CHOICES.items():
        options = {"quantizer": "int8", "calibration": calibration, "validation": False}
        started = time.process_time()
        with silenced():
            edge, cost = et_passkit.measure(
                model, calibration[0], TARGETS[flow], **options, **choices
            )
        figures = time.process_time() - started, cost.estimate, cost.sram_kib
        cells = [f"{figure:,.0f}" if figure else "" for figure in figures]
        given = history_of(edge).unit.methods["forward"].program
        yield (
            f"{flow} {label}",
            et_passkit.simulator(edge) if flow == "xnnpack" else given.module(),
            cells,
        )


def by_nncf(model: torch.nn.Module, calibration: Batches) -> Iterator[Run]:
    """With its defaults. The result runs in PyTorch."""
    importlib.import_module("et_passkit_openvino.stack")  # No telemetry.
    import nncf

    started = time.process_time()
    with silenced():
        captured = torch.export.export(model, calibration[0]).module(check_guards=False)
        data = nncf.Dataset([image for (image,) in calibration])
        quantized = nncf.quantize(captured, data, subset_size=len(calibration))
    yield "nncf", quantized, [f"{time.process_time() - started:,.0f}", "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    flows = [*TARGETS, "nncf"]
    parser.add_argument("--flows", nargs="+", choices=flows, default=["u55", "xnnpack", "nncf"])
    parser.add_argument("--tests", type=int, default=_PHOTOGRAPHS - CALIBRATION)
    options = parser.parse_args()
    images, classes = photographs(_SIZE, options.tests - VALIDATION)
    calibration, labels = images[:CALIBRATION], torch.tensor(classes[CALIBRATION:])

    @torch.no_grad()
    def classes_of(run: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([run(*image).argmax(1) for image in images[CALIBRATION:]])

    for name in options.models:
        model = timm.create_model(MODELS[name], pretrained=True).eval()
        expected = classes_of(model)
        rows = [["float", f"{(expected == labels).float().mean():.1%}", "", "", "", ""]]
        for flow in options.flows:
            runs = (
                by_nncf(model, calibration) if flow == "nncf" else lowered(model, calibration, flow)
            )
            for label, run, cells in runs:
                found = classes_of(run)
                shares = (f"{(found == right).float().mean():.1%}" for right in (labels, expected))
                rows.append([label, *shares, *cells])
        header = name, "top-1", "agreement", "seconds", "estimate", "SRAM, KiB"
        print(format_table(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
