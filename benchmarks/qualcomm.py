"""ExecuTorch's stock flow for Qualcomm beside ours, on the HTP compiler and its x86 emulator.

make bench NAME=qualcomm ARGS="--models erf_gelu bert --precisions int8"
"""

from __future__ import annotations

import argparse
import logging
from dataclasses import dataclass
from typing import Any

import torchvision
import transformers
from torch import Tensor, nn

import et_passkit
from benchmarks import zoo
from benchmarks.handwritten import HANDWRITTEN, Maker

TARGET = "qualcomm:sm8650"
QUANTIZERS = {"int8": "int8", "fp16": None}


class HiddenStates(nn.Module):
    """A transformers model as a function from one tensor to one tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).last_hidden_state


def vit() -> nn.Module:
    """With the GELU that the library writes out by hand."""
    config = transformers.ViTConfig(
        image_size=64,
        patch_size=8,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        hidden_act="gelu_python",
    )
    return HiddenStates(transformers.ViTModel(config, add_pooling_layer=False))


def swin() -> nn.Module:
    """Its windows are permutations of rank 6."""
    config = transformers.SwinConfig(
        image_size=64, embed_dim=32, depths=[1, 1], num_heads=[2, 4], window_size=4
    )
    return HiddenStates(transformers.SwinModel(config, add_pooling_layer=False))


PUBLIC: dict[str, tuple[Maker, tuple[int, ...]]] = {
    "shufflenet_v2": (torchvision.models.shufflenet_v2_x0_5, zoo.IMAGE),
    "espcn": zoo.ZOO["espcn"],
    "vit": (vit, zoo.IMAGE),
    "swin": (swin, zoo.IMAGE),
}
MODELS = HANDWRITTEN | PUBLIC


@dataclass(frozen=True)
class Result:
    delegates: int
    cpu_operators: int
    sqnr_db: float
    ddr_bytes: float

    def cells(self) -> list[str]:
        counts = map(str, (self.delegates, self.cpu_operators))
        return [*counts, f"{self.sqnr_db:.1f}", f"{self.ddr_bytes / 1000:,.0f}"]


def run(
    model: nn.Module, inputs: tuple[Tensor, ...], target: Any = TARGET, **options: Any
) -> Result:
    """Lower a model, which the cheap check runs on the emulator and compares with float."""
    _, cost = et_passkit.measure(model, inputs, target, **options)
    assert cost.sqnr_db is not None
    return Result(cost.delegates, cost.cpu_operators, cost.sqnr_db, cost.estimate or 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=QUANTIZERS, default=list(QUANTIZERS))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)

    rows = []
    for precision in arguments.precisions:
        for name in arguments.models:
            model, inputs = zoo.build(*MODELS[name])
            stock = run(model, inputs, quantizer=QUANTIZERS[precision], only=[])
            ours = run(model, inputs, quantizer=QUANTIZERS[precision])
            pairs = zip(stock.cells(), ours.cells(), strict=True)
            rows.append([name, precision, *(f"{before} → {after}" for before, after in pairs)])

    # At the end and in one piece, because the vendor's libraries print as they go.
    header = ["Model", "Precision", "Delegates", "CPU operators", "SQNR, dB", "DDR, kB"]
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
