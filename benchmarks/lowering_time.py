"""How long a default lowering takes beside stock's, and where our part of it goes.

make bench NAME=lowering_time ARGS="--targets xnnpack openvino"
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm
import torch
from torch import nn

import et_passkit
from benchmarks.timing import lowering_seconds
from et_passkit.reporting.tables import format_table

TARGETS = "xnnpack arm:ethos-u55-128 arm:cortex-m55 arm:vgf qualcomm:sm8650 openvino".split()
_BATCHES = 8


def encoder() -> nn.Module:
    layers = (nn.TransformerEncoderLayer(128, 4, 256, batch_first=True) for _ in range(2))
    return nn.Sequential(*layers)


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "resnet18": (lambda: timm.create_model("resnet18.a1_in1k", pretrained=True), (1, 3, 224, 224)),
    "encoder": (encoder, (1, 32, 128)),
}


@dataclass(frozen=True, order=True)
class Seconds:
    """``passes`` includes what the vendor's compiler takes to price their rewrites."""

    total: float
    passes: float
    verification: float
    check: float


def timed(model: nn.Module, sizes: tuple[int, ...], target: str, **options: Any) -> Seconds:
    """The time does not depend on what the inputs show, so they are noise."""
    torch.manual_seed(0)
    batches = [(torch.randn(sizes),) for _ in range(_BATCHES)]
    options |= {"quantizer": "int8", "calibration": batches}
    edge, before, check = lowering_seconds(et_passkit.lower, model, batches[0], target, **options)
    records = edge.report.passes
    return Seconds(
        before + check,
        sum(record.seconds for record in records),
        sum(record.verify_seconds for record in records),
        check,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=2, help="of which the quickest counts")
    arguments = parser.parse_args()
    rows = []
    for target in arguments.targets:
        timed(nn.Linear(4, 4), (1, 4), target)  # Imports the vendor's stack.
        for name in arguments.models:
            torch.manual_seed(0)
            make, sizes = MODELS[name]
            case = make().eval(), sizes, target
            rounds = [
                (timed(*case, only=[], validation=False), timed(*case))
                for _ in range(arguments.rounds)
            ]
            stock, ours = map(min, zip(*rounds, strict=True))
            parts = ours.passes, ours.verification, ours.check
            times = (f"{seconds:.1f}" for seconds in (stock.total, ours.total, *parts))
            rows.append((target, name, *times, f"{1 - stock.total / ours.total:.0%}"))
    header = "target", "model", "stock, s", "ours, s", "passes", "verification", "check", "share"
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
