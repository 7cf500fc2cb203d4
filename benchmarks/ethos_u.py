"""Stock ExecuTorch beside et-passkit on Ethos-U: Vela's cycles, SRAM, and int8 accuracy."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from matplotlib.figure import Figure

from benchmarks.zoo import ZOO, build
from et_passkit import measure
from et_passkit.cli.terminal import silenced
from et_passkit.reporting.tables import format_table

CHIPS = ("ethos-u55-128", "ethos-u85-256")
CHART = Path(__file__).parents[1] / "docs" / "images" / "ethos-u.svg"
CALIBRATION_INPUTS, TEST_INPUTS = 8, 32


@dataclass(frozen=True)
class Result:
    cycles: int
    delegates: int
    cpu_operators: int
    sram_kib: float
    sqnr: float


Pairs = dict[str, tuple[Result, Result]]
"""Stock and ours, by model."""


def compile_spec(setting: str) -> EthosUCompileSpec:
    """Of a chip, perhaps with a memory mode after a slash."""
    chip, _, mode = setting.partition("/")
    return EthosUCompileSpec(chip, memory_mode=mode or None)


def titled(setting: str) -> str:
    """With the memory mode, since ratios differ from one to another."""
    spec = compile_spec(setting)
    (mode,) = (flag for flag in spec.compiler_flags if flag.startswith("--memory-mode"))
    return f"{spec.target}, {mode.partition('=')[2]}"


def run(name: str, chip: str, stock: bool) -> Result:
    model, example = build(*ZOO[name])
    torch.manual_seed(1)
    inputs = [(torch.randn_like(example[0]),) for _ in range(CALIBRATION_INPUTS + TEST_INPUTS)]
    calibration, tests = inputs[:CALIBRATION_INPUTS], inputs[CALIBRATION_INPUTS:]
    with silenced():
        _, cost = measure(
            *(model, example, EthosUPartitioner(compile_spec(chip))),
            quantizer="int8",
            calibration=calibration,
            validation=tests,
            only=[] if stock else None,
        )
    assert cost.estimate is not None and cost.sram_kib is not None and cost.sqnr_db is not None
    counts = cost.delegates, cost.cpu_operators
    return Result(int(cost.estimate), *counts, cost.sram_kib, cost.sqnr_db)


def remembered(folder: Path | None, name: str, chip: str, stock: bool) -> Result:
    if folder is None:
        return run(name, chip, stock)
    file = folder / f"{name}.{chip.replace('/', '.')}.{'stock' if stock else 'ours'}.json"
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(asdict(run(name, chip, stock))))
    return Result(**json.loads(file.read_text()))


def ratios(pairs: Pairs) -> dict[str, float]:
    found = {name: ours.cycles / stock.cycles for name, (stock, ours) in pairs.items()}
    return found | {"geometric mean": statistics.geometric_mean(found.values())}


def table(pairs: Pairs) -> str:
    def both(pair: Sequence[Result], field: str, form: str = "") -> str:
        return " -> ".join(format(getattr(result, field), form) for result in pair)

    columns = {"delegates": "", "cpu_operators": "", "sram_kib": ".0f", "sqnr": ".1f"}
    rows = [
        (
            name,
            both(pair, "cycles", ","),
            f"{ratios(pairs)[name]:.2f}",
            *(both(pair, field, form) for field, form in columns.items()),
        )
        for name, pair in pairs.items()
    ]
    rows.append(("geometric mean", "", f"{ratios(pairs)['geometric mean']:.2f}", "", "", "", ""))
    header = ("model", "cycles", "ratio", "delegates", "CPU operators", "SRAM KiB", "SQNR dB")
    return format_table(header, rows)


def draw(results: dict[str, Pairs], file: Path) -> None:
    figure = Figure(figsize=(4.5 * len(results) + 1, 4.2), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    first = ratios(next(iter(results.values())))
    names = [*sorted([*first][:-1], key=first.__getitem__), "geometric mean"]
    for panel, (chip, pairs) in zip(panels, results.items(), strict=True):
        values = [ratios(pairs)[name] for name in names]
        panel.barh(names, 1, color="#e3e6ea", height=0.7)
        bars = panel.barh(names, values, color=["#2b7bba"] * len(pairs) + ["#12395b"], height=0.7)
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.set(
            title=titled(chip),
            xlim=(0, 1.12),
            xticks=[0, 0.5, 1],
            xticklabels=["0", "0.5", "stock"],
        )
        panel.tick_params(left=False)
        panel.spines[["top", "right", "left"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Cycles with et-passkit, relative to stock ExecuTorch (Vela's estimates)")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ZOO, default=list(ZOO))
    parser.add_argument("--chips", nargs="+", default=list(CHIPS), metavar="CHIP[/MEMORY_MODE]")
    parser.add_argument("--chart", type=Path, help="by default, a full run redraws the README's")
    parser.add_argument("--resume", type=Path, help="a folder that keeps finished measurements")
    args = parser.parse_args()

    results: dict[str, Pairs] = {chip: {} for chip in args.chips}
    for chip, pairs in results.items():
        for name in args.models:
            print(f"Lowering {name} for {chip}", file=sys.stderr)
            stock, ours = (remembered(args.resume, name, chip, flag) for flag in (True, False))
            pairs[name] = stock, ours
        print(
            f"\n{titled(chip)}, stock -> et-passkit. Cycles are Vela's estimates.\n{table(pairs)}\n"
        )
    full = (args.models, args.chips) == (list(ZOO), list(CHIPS))
    if chart := args.chart or (full and CHART):
        draw(results, chart)
        print(f"Drew {chart}")


if __name__ == "__main__":
    main()
