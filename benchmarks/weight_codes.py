"""Uniform levels beside clustering and 2:4 sparsity, on the last stage of pretrained resnet18.

All are rounded with compensation. The SQNR is that of the fake-quantized graph on unseen images.
The images are those of ``pretrained.py``.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from scipy.cluster.vq import kmeans2

import et_passkit
from benchmarks.pretrained import resnet18
from et_passkit.accuracy.metrics import worst_db
from et_passkit.api.capturing import capture
from et_passkit.api.compiling import Compiler
from et_passkit.cli.terminal import silenced
from et_passkit.quantization.layers import layer_of
from et_passkit.quantization.rounding import Rounder
from et_passkit.quantization.scheme import Scheme
from et_passkit.quantization.weights import Rounded, Weight, weights_of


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


def main() -> None:
    task = resnet18()
    program, example = capture(task.model, task.inputs[0], None)
    with torch.no_grad():
        expected = [[task.model(*batch)] for batch in task.tests[:32]]
    for chip, trials in TRIALS.items():
        plan = et_passkit.plan(f"arm:{chip}", verify=False)
        int8 = {"int8": et_passkit.Preset("int8", "")}
        compiler = Compiler(plan, Scheme(int8, "int8"))
        unfolded = compiler.quantized(
            plan.pre_quant(program), example, task.calibration, None
        ).unfolded
        late = [w for w in weights_of(unfolded) if layer_of(w.layer)[1].startswith("layer4")]
        rounder = Rounder(unfolded, late, task.calibration)
        for code, setting in trials:
            weights = {weight.name: code(rounder, weight, setting) for weight in late}
            compiler = Compiler(plan, Scheme(int8, "int8", weights=weights))
            cycles, quantized = _lower(compiler, program, example, task.calibration)
            sqnr_db = worst_db(expected, [[quantized(*batch)] for batch in task.tests[:32]])
            print(
                f"{chip}, {code.__name__} {setting}: {cycles:,.0f} cycles, {sqnr_db:.1f} dB",
                flush=True,
            )


def _lower(compiler: Compiler, *arguments: Any) -> tuple[float, torch.nn.Module]:
    lowerings = []

    def lower() -> Any:
        lowerings.append(compiler.lower(*arguments, None))  # type: ignore[call-arg]
        return lowerings[-1].edge

    with silenced():
        _, estimate = compiler.toolchain.estimate(lower)
    assert estimate is not None
    return estimate.value, lowerings[-1].snapshots.compiled.module()


if __name__ == "__main__":
    main()
