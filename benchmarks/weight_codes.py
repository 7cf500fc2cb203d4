"""Uniform levels beside clustering and 2:4 sparsity, on the last stage of pretrained resnet18.

All are rounded with compensation. The SQNR is that of the fake-quantized graph on unseen images.
The images are those of ``pretrained.py``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch.fx import Node

import et_passkit
from benchmarks.pretrained import resnet18
from et_passkit import PassSpec, Step
from et_passkit.api.plan import targets_of
from et_passkit.calibration import CalibratedPass, Calibration, Gram
from et_passkit.calibration.rounding import Rounder, grams_for
from et_passkit.calibration.weights import Rounded, Weight
from et_passkit.cli.terminal import silenced
from et_passkit.engine import Draft, Program
from et_passkit.lowering.lowered import history_of
from et_passkit.quantization.layers import layer_of
from et_passkit.verification.outputs import worst_db


def uniform(rounder: Rounder, weight: Weight, levels: int) -> Rounded:
    return rounder.round(weight, weight.steps * weight.largest_code / levels)


def clustered(rounder: Rounder, weight: Weight, count: int) -> Rounded:
    """The layer's codes come from one palette, which k-means has chosen."""
    sample = (weight.values.flatten(1) / weight.steps[:, None]).flatten()[::23].numpy()
    start = np.quantile(sample, np.linspace(0.0002, 0.9998, count))
    palette = (
        torch.from_numpy(kmeans2(sample, start, 30, minit="matrix")[0]).float().round().unique()
    )
    borders = (palette[1:] + palette[:-1]) / 2
    return rounder.round(weight, weight.steps, lambda x, _: palette[torch.bucketize(x, borders)])


def sparse(rounder: Rounder, weight: Weight, kept: int) -> Rounded:
    """Of each four input channels, the largest are kept. The U85 finds such weights by itself."""
    ranks = weight.values.abs().unflatten(1, (-1, 4)).argsort(2, descending=True).argsort(2)
    keep = (ranks < kept).reshape(len(ranks), -1)
    return rounder.round(weight, weight.steps, lambda x, k: x.round().clamp(-127, 127) * keep[:, k])


TRIALS = {
    "ethos-u55-128": [
        (uniform, 127),
        (uniform, 15),
        (uniform, 7),
        (clustered, 32),
        (clustered, 16),
    ],
    "ethos-u85-256": [(uniform, 127), (uniform, 15), (sparse, 2)],
}


@dataclass(frozen=True)
class Recode(CalibratedPass[Gram | None]):
    """Gives the last stage's weights other codes, with compensation."""

    code: Callable[[Rounder, Weight, int], Rounded]
    setting: int

    allowed_loss_db = math.inf

    def learns_from(self, batch: int) -> bool:
        return True

    def match(self, program: Program, calibration: Calibration) -> dict[Node, Gram | None]:
        weights = calibration.weights(program)
        return grams_for(w for w in weights if layer_of(w.layer)[1].startswith("layer4"))

    def run(self, draft: Draft, seen: Mapping[Node, Gram | None], calibration: Calibration) -> None:
        for weight in (w for w in calibration.weights(draft.program) if w.layer in seen):
            weight.set_rounded(self.code(Rounder(seen[weight.layer]), weight, self.setting))


def main() -> None:
    task = resnet18()
    with torch.no_grad():
        expected = [[task.model(*batch)] for batch in task.tests[:32]]
    for chip, trials in TRIALS.items():
        for code, setting in trials:
            (target,) = targets_of(et_passkit.plan(f"arm:{chip}", verify=False))
            spec = PassSpec("bench.recode", partial(Recode, code, setting), calibrated="quantized")
            steps = (*target.steps, Step(spec, "pre_quant", "this benchmark", ""))
            plan = et_passkit.Plan((replace(target, steps=steps, selection=None),))
            data: dict[str, Any] = {"calibration": task.calibration, "validation": False}
            with silenced():
                edge, cost = et_passkit.measure(
                    task.model, task.inputs[0], plan, quantizer="int8", **data
                )
            quantized = history_of(edge).unit.methods["forward"].program.module()
            sqnr_db = worst_db(expected, [[quantized(*batch)] for batch in task.tests[:32]])
            print(
                f"{chip}, {code.__name__} {setting}: {cost.estimate:,.0f} cycles, {sqnr_db:.1f} dB",
                flush=True,
            )


if __name__ == "__main__":
    main()
