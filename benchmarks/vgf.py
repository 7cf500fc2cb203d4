"""What each optional pass does for an int8 model on VGF: its SQNR, and its time in emulation.

The emulation runs a shader for each TOSA operator on the CPU. So its time shows work that a pass
saves, and is no GPU's.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import et_passkit
from benchmarks import zoo
from benchmarks.survey import load_vulkan_layers
from benchmarks.xnnpack_folds import shufflenet_stage
from et_passkit.accuracy import runtime
from et_passkit.cli.terminal import silenced
from et_passkit.planning.catalog import catalog
from et_passkit.reporting.tables import format_table
from et_passkit.verification.outputs import compare

TARGET, ROUNDS = "arm:vgf", 15


def padded() -> nn.Module:
    """As TensorFlow pads for a stride of two."""
    strided = nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(16, 16, 3, 2, groups=16)
    return nn.Sequential(zoo.conv_relu(3, 16, 1), *strided, zoo.conv_relu(16, 8, 1))


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    **{name: zoo.ZOO[name] for name in list(zoo.ZOO)[:5]},
    "padded": (padded, zoo.IMAGE),
    "convnext": zoo.ZOO["convnext"],
    "shufflenet_stage": (shufflenet_stage, (1, 24, 16, 16)),
    "vit": zoo.QUICK["vit"],
}


class Variant:
    """A model lowered with a plan, and measured on inputs that calibration never saw."""

    def __init__(self, name: str, plan: et_passkit.Plan) -> None:
        model, (x,) = zoo.build(*MODELS[name])
        *batches, self._inputs = [(torch.randn_like(x),) for _ in range(5)]
        edge = et_passkit.lower(
            model, (x,), plan, quantizer="int8", calibration=batches, validation=False
        )
        self.changed = {record.name for record in plan.report.passes if record.changed}
        self._run = runtime.load(edge.to_executorch().buffer, "forward")
        self.db = compare([[model(*self._inputs).detach()]], [self._run(self._inputs)])[0].sqnr_db

    def seconds(self) -> float:
        started = time.perf_counter()
        self._run(self._inputs)
        return time.perf_counter() - started

    def beside(self, other: Variant) -> tuple[str, str]:
        """Taking turns exposes both to the same load on the machine."""
        ratio = statistics.median(self.seconds() / other.seconds() for _ in range(ROUNDS))
        return f"{ratio:.2f}", f"{other.db:.1f} → {self.db:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--each", action="store_true", help="also try each pass that is off")
    arguments = parser.parse_args()
    load_vulkan_layers()
    plan = partial(et_passkit.plan, TARGET, verify=False)
    on = {step.name for step in plan().steps}
    tunable = [s.name for s in et_passkit.plan("arm:ethos-u85-256").steps if s.spec.tunable]
    offered = {step.name for step in catalog(TARGET).steps}
    off = [one for one in tunable if one in offered - on]
    rows = []
    for name in arguments.models:
        with silenced():
            ours = Variant(name, plan())
            rows.append(
                (name, "defaults, beside stock", *ours.beside(Variant(name, plan(only=[]))))
            )
            if arguments.each:
                for one in sorted(Variant(name, plan(enable=off)).changed - on):
                    rows.append((name, one, *Variant(name, plan(enable=[one])).beside(ours)))
    print(format_table(("model", "passes", "relative time", "dB"), rows))


if __name__ == "__main__":
    main()
