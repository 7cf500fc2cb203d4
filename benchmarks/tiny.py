"""MLPerf Tiny's trained models on Ethos-U: TFLite, stock ExecuTorch and et-passkit, by Vela.

make bench NAME=tiny ARGS=path/to/tiny

The folder is searched for the four files. They are MLCommons', in github.com/mlcommons/tiny.
"""

from __future__ import annotations

import argparse
import csv
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from matplotlib.figure import Figure

from benchmarks.ethos_u import CALIBRATION_INPUTS, CHIPS, TEST_INPUTS, titled
from benchmarks.tflite_models import TFLiteModel
from et_passkit import Cost, measure
from et_passkit.cli.terminal import silenced
from et_passkit.reporting.tables import format_table

FILES = {
    "anomaly": "ad01_int8.tflite",
    "resnet8": "pretrainedResnet_quant.tflite",
    "keywords": "kws_ref_model.tflite",
    "wake_words": "vww_96_int8.tflite",
}
FLOWS: dict[str, dict[str, Any]] = {
    "stock": {"only": []},
    "ours, planar input": {},
    "ours": {"enable": ["arm.channels_last_io"]},  # TFLite's input is channels-last too.
}
CHART = Path(__file__).parents[1] / "docs" / "images" / "tiny.svg"
MEAN = "geometric mean"


@dataclass(frozen=True)
class Row:
    tflite: int
    costs: dict[str, Cost]


def tflite_cycles(file: Path, chip: str) -> int:
    """With ExecuTorch's flags, except the output format, which only its runtime reads."""
    flags = " ".join(EthosUCompileSpec(chip).compiler_flags).split()
    flags = [flag for flag in flags if not flag.startswith("--output-format")]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ethosu.vela", *flags, "--output-dir", folder]
        subprocess.run([*command, file.resolve()], check=True, stdout=subprocess.DEVNULL)
        (summary,) = Path(folder).glob("*summary*.csv")
        return int(float(next(csv.DictReader(summary.read_text().splitlines()))["cycles_total"]))


def run(file: Path, chip: str) -> Row:
    model = TFLiteModel(file).eval()
    torch.manual_seed(0)
    inputs = [(torch.rand(model.input_shape),) for _ in range(CALIBRATION_INPUTS + TEST_INPUTS)]
    data = {"calibration": inputs[:CALIBRATION_INPUTS], "validation": inputs[CALIBRATION_INPUTS:]}
    with silenced():
        costs = {
            flow: measure(model, inputs[0], f"arm:{chip}", quantizer="int8", **data, **options)[1]
            for flow, options in FLOWS.items()
        }
    return Row(tflite_cycles(file, chip), costs)


def ratios(rows: dict[str, Row], flow: str) -> dict[str, float]:
    found = {name: (row.costs[flow].estimate or 0) / row.tflite for name, row in rows.items()}
    return found | {MEAN: statistics.geometric_mean(found.values())}


def table(rows: dict[str, Row]) -> str:
    lines = [
        (
            *(name, f"{row.tflite:,}"),
            *(f"{c.estimate:,.0f} ({ratios(rows, f)[name]:.2f})" for f, c in row.costs.items()),
            " / ".join(f"{cost.sqnr_db:.1f}" for cost in row.costs.values()),
            " / ".join(str(cost.cpu_operators) for cost in row.costs.values()),
        )
        for name, row in rows.items()
    ]
    lines.append((MEAN, "", *(f"{ratios(rows, flow)[MEAN]:.2f}" for flow in FLOWS), "", ""))
    return format_table(("model", "TFLite", *FLOWS, "SQNR dB", "CPU operators"), lines)


def draw(results: dict[str, dict[str, Row]], file: Path) -> None:
    figure = Figure(figsize=(4.5 * len(results) + 1, 3.4), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    styles = {
        "stock": ("stock ExecuTorch", "#b8bec6", -0.2),
        "ours": ("et-passkit", "#2b7bba", 0.2),
    }
    for panel, (chip, rows) in zip(panels, results.items(), strict=True):
        for flow, (label, color, offset) in styles.items():
            values = list(ratios(rows, flow).values())
            places = [place + offset for place in range(len(values))]
            bars = panel.barh(places, values, 0.38, color=color, label=label)
            panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.axvline(1, color="#12395b", linewidth=0.8, zorder=0)
        panel.set(title=titled(chip), xlim=(0, 2.1), xticks=[0, 1, 2])
        panel.set(xticklabels=["0", "TFLite", "2"], yticks=range(len(rows) + 1))
        panel.set(yticklabels=[*rows, MEAN])
        panel.tick_params(left=False)
        panel.spines[["top", "right", "left"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[-1].legend(frameon=False, loc="upper right")
    figure.supxlabel("Cycles on MLPerf Tiny, relative to TFLite (Vela's estimates)")
    figure.savefig(file, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--chips", nargs="+", default=list(CHIPS))
    parser.add_argument("--chart", type=Path, help="by default, a full run redraws the README's")
    args = parser.parse_args()
    found = {file.name.casefold(): file for file in sorted(args.folder.rglob("*"))}
    if missing := [FILES[name] for name in args.models if FILES[name].casefold() not in found]:
        parser.error(f"{args.folder} has no {', '.join(missing)}. Give a clone of mlcommons/tiny.")

    results = {}
    for chip in args.chips:
        results[chip] = {name: run(found[FILES[name].casefold()], chip) for name in args.models}
        print(f"\n{titled(chip)}. Vela's cycles (ratio to TFLite)\n{table(results[chip])}\n")
    full = (args.models, args.chips) == (list(FILES), list(CHIPS))
    if chart := args.chart or (full and CHART):
        draw(results, chart)
        print(f"Drew {chart}")


if __name__ == "__main__":
    main()
