"""Wall-clock time of float models on XNNPACK, without and with each of the host's folds."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import timm.models
from executorch.runtime import Runtime
from torch import Tensor, nn
from torchvision.models.shufflenetv2 import InvertedResidual

import et_passkit
from benchmarks.zoo import build, conv_relu, focus, space_to_depth
from et_passkit.reporting.tables import format_table

IMAGE = (1, 3, 224, 224)


def padded() -> nn.Module:
    depthwise = nn.Conv2d(32, 32, 3, groups=32)
    return nn.Sequential(
        conv_relu(3, 32, stride=2), nn.ZeroPad2d(1), depthwise, conv_relu(32, 16, 1)
    )


def shufflenet_stage() -> nn.Module:
    blocks = [InvertedResidual(24, 116, 2), *(InvertedResidual(116, 116, 1) for _ in range(3))]
    return nn.Sequential(*blocks, conv_relu(116, 16, 1))


def transformer() -> nn.Module:
    return timm.models.VisionTransformer(embed_dim=192, depth=2, num_heads=3, num_classes=10)


CASES: list[tuple[str, Callable[[], nn.Module], tuple[int, ...]]] = [
    ("core.fold_space_to_depth", space_to_depth, IMAGE),
    ("core.fold_space_to_depth", focus, IMAGE),
    ("core.fold_padding", padded, IMAGE),
    ("core.fold_channel_shuffle", shufflenet_stage, (1, 24, 56, 56)),
    ("core.hoist_slices", transformer, IMAGE),
    ("core.split_linear", transformer, IMAGE),
]


def timer(model: nn.Module, inputs: tuple[Tensor], passes: list[str]) -> Callable[[], float]:
    """A function that runs the model once, and gives the seconds that it took."""
    buffer = et_passkit.lower(model, inputs, "xnnpack", only=passes).to_executorch().buffer
    program = Runtime.get().load_program(buffer)
    method = program.load_method("forward")

    def run(_keep_alive: object = program) -> float:
        started = time.perf_counter()
        method.execute(inputs)
        return time.perf_counter() - started

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds
    default = {step.name for step in et_passkit.plan("xnnpack").steps}
    rows = []
    for name, make, sizes in CASES:
        model, inputs = build(make, sizes)
        timers = timer(model, inputs, []), timer(model, inputs, [name])
        # Taking turns exposes both to the same load on the machine.
        samples = [[run() for run in timers] for _ in range(rounds)]
        stock, ours = (statistics.median(times) * 1e3 for times in zip(*samples, strict=True))
        figures = f"{stock:.2f}", f"{ours:.2f}", f"{stock / ours:.2f}x"
        rows.append((name, make.__name__, *figures, "on" if name in default else "off"))
    print(format_table(("pass", "model", "stock ms", "with it ms", "speedup", "default"), rows))


if __name__ == "__main__":
    main()
