"""Instructions and SQNR of int8 models on a Cortex-M in QEMU, stock beside ours.

make bench NAME=cortex_m ARGS="EXECUTORCH CMSIS_NN --tiny path/to/tiny"

The first two are checkouts. The folder is searched for MLPerf Tiny's files, as in `tiny`.
"""

from __future__ import annotations

import argparse
import re
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import et_passkit
from benchmarks import tiny, zoo
from benchmarks.layers import layers
from benchmarks.quick_export import quick_export
from benchmarks.tflite_models import TFLiteModel
from benchmarks.xnnpack_folds import shufflenet_stage
from et_passkit.accuracy.isolation import ToolError, isolated
from et_passkit.engine.internals import pytree

Subject = tuple[nn.Module, tuple[Tensor, ...]]
CALIBRATED, VALIDATED, SECONDS = 8, 2, 900
ZOO = [*list(zoo.QUICK)[:5], "vit"]
SIGNALS: dict[str, dict[str, Any]] = {
    "conv1d_strided": {"stride": 2, "padding": 2},
    "conv1d_grouped": {"groups": 4},
    "conv1d_depthwise": {"groups": 16, "padding": 2},
    "conv1d_depthwise_strided": {"groups": 16, "stride": 3},
    "conv1d_grouped_strided": {"groups": 2, "stride": 2, "padding": 1},
    "conv1d_dilated": {"dilation": 4},
}


@dataclass(frozen=True)
class Run:
    """``is_exact`` if QEMU gives the bits of the reference kernels in PyTorch."""

    instructions: float
    db: float
    is_exact: bool
    passes: list[str]

    def __str__(self) -> str:
        return f"{self.instructions:,.0f}, {self.db:.1f} dB" + ", inexact" * (not self.is_exact)


def models(folder: Path | None) -> dict[str, Subject]:
    def signal(settings: dict[str, Any]) -> nn.Module:
        return nn.Sequential(nn.Conv1d(16, 16, 5, **settings), nn.ReLU(), nn.Conv1d(16, 8, 1))

    torch.manual_seed(0)
    files = {file.name.casefold(): file for file in folder.rglob("*")} if folder else {}
    found: dict[str, Subject] = {}
    for name, file in tiny.FILES.items() if folder else ():
        model = TFLiteModel(files[file.casefold()]).eval()
        found[name] = model, (torch.rand(model.input_shape),)
    found |= {name: zoo.build(partial(signal, own), (1, 16, 64)) for name, own in SIGNALS.items()}
    found |= {name: zoo.build(*zoo.QUICK[name]) for name in ZOO}
    causal = nn.ZeroPad1d((8, 0)), nn.Conv1d(8, 8, 3, dilation=4), nn.ReLU(), nn.Conv1d(8, 8, 1)
    found["causal_dilated_conv1d"] = nn.Sequential(*causal), (torch.randn(1, 8, 64),)
    embedding = nn.Linear(32, 32), zoo.Apply(partial(nn.functional.normalize, dim=-1))
    found["l2_normalised_embedding"] = nn.Sequential(*embedding), (torch.randn(1, 32),)
    found["shufflenet_stage"] = zoo.build(shufflenet_stage, (1, 24, 16, 16))
    return found | layers()


def run(subject: Subject, target: str, **options: Any) -> Run:
    model, (x, *masks) = subject
    torch.manual_seed(0)
    draw = torch.rand_like if x.min() >= 0 else torch.randn_like
    batches = [(draw(x), *masks) for _ in range(CALIBRATED + VALIDATED)]
    data = {"calibration": batches[:CALIBRATED], "validation": batches[CALIBRATED:]}
    lower: Callable[..., Any] = partial(
        et_passkit.measure, model, batches[0], target, quantizer="int8", **data, **options
    )
    edge, cost = lower()
    if edge.report.accuracy is None:
        raise RuntimeError(edge.report.unmeasured)
    reference, _ = lower(simulator="reference-kernels", cost_model="operations", validation=False)
    outputs = [pytree.tree_leaves(et_passkit.simulator(e)(*batches[-1])) for e in (edge, reference)]
    changed = [record.name for record in edge.report.passes if record.changed]
    return Run(cost.estimate, cost.sqnr_db, all(map(torch.equal, *outputs)), changed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executorch", type=Path)
    parser.add_argument("cmsis_nn", type=Path)
    parser.add_argument("--tiny", type=Path)
    parser.add_argument("--chip", default="cortex-m55")
    parser.add_argument("--match", type=re.compile, default="", help="a pattern for the names")
    parser.add_argument("--enable", nargs="+", default=[], help="more passes for ours")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    board = {"executorch_source": arguments.executorch, "cmsis_nn_source": arguments.cmsis_nn}

    def attempt(subject: Subject, **passes: Any) -> Run | str:
        target = f"arm:{arguments.chip}"
        try:
            return isolated(lambda: run(subject, target, target_options=board, **passes), SECONDS)
        except ToolError as error:
            return f"error: {' '.join(str(error).split())[:300]}"

    ratios = []
    with quick_export():
        # Workers are forks, so what this imports is not imported again.
        et_passkit.measure(nn.Linear(4, 4), (torch.ones(1, 4),), "arm:cortex-m55", quantizer="int8")
        for name, subject in models(arguments.tiny).items():
            if not arguments.match.search(name):
                continue
            stock, ours = attempt(subject, only=[]), attempt(subject, enable=arguments.enable)
            note = ""
            if isinstance(stock, Run) and isinstance(ours, Run):
                ratios.append(ours.instructions / stock.instructions)
                note = f"{ratios[-1]:.2f}"
            print(
                name,
                stock,
                ours,
                note,
                " ".join(getattr(ours, "passes", ())),
                sep=" | ",
                flush=True,
            )
    print(f"Geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
