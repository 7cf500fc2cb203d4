"""What training with `prepare_qat` wins back, on the Free Spoken Digit Dataset.

RECORDINGS names its folder of recordings, as for ``pretrained.py``. The labels are the dataset's.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import numpy as np
import torch
from scipy.io import wavfile
from torch import Tensor, nn
from torch.nn import functional

import et_passkit
from et_passkit.cli.terminal import silenced

Examples = tuple[Tensor, Tensor]
_SAMPLES, _BATCH, _CALIBRATION = 8000, 50, 64
_TEST_TAKES = 5  # Of each digit by each speaker, as the dataset itself divides them.


def spectrogram(file: Path) -> Tensor:
    """Of one second, in 32 bands and 32 frames."""
    sound = torch.from_numpy(wavfile.read(file)[1].astype(np.float32))[:_SAMPLES]
    sound = functional.pad(sound / sound.abs().max(), (0, _SAMPLES - len(sound)))
    power = sound.stft(256, 255, window=torch.hann_window(256), return_complex=True).abs().square()
    return (functional.avg_pool2d(power[None, :128], (4, 1)) + 1e-4).log() / 4 + 1


def examples(files: list[Path]) -> Examples:
    return torch.stack(list(map(spectrogram, files))), torch.tensor([int(f.name[0]) for f in files])


def separable() -> nn.Module:
    """Small, and of depthwise layers, which have few weights to average errors over."""

    def layer(
        inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
    ) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())

    layers = [layer(1, 16, 3, 2)]
    for inputs, outputs, stride in ((16, 24, 2), (24, 24, 1), (24, 32, 2)):
        layers += [layer(inputs, inputs, 3, stride, inputs), layer(inputs, outputs, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def train(model: nn.Module, data: Examples, epochs: int, rate: float) -> nn.Module:
    (x, labels), optimizer = data, torch.optim.Adam(model.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(x) // _BATCH)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(_BATCH):
            optimizer.zero_grad()
            functional.cross_entropy(model(x[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="arm:ethos-u55-128")
    parser.add_argument("--presets", nargs="+", default=["int8", "a8w4"])
    args = parser.parse_args()
    files = sorted(Path(os.environ["RECORDINGS"]).glob("*.wav"))
    is_test = {file: int(file.stem.rpartition("_")[2]) < _TEST_TAKES for file in files}
    data, (x, labels) = (
        examples([f for f in files if is_test[f] == side]) for side in (False, True)
    )
    torch.manual_seed(0)
    model = train(separable(), data, epochs=15, rate=1e-2)
    calibration = [(data[0][row, None],) for row in torch.randperm(len(data[0]))[:_CALIBRATION]]
    print(f"float: {(model(x).argmax(1) == labels).float().mean():.1%} of {len(x)} recordings")

    def shipped(module: nn.Module, **options: object) -> str:
        with silenced():
            edge, cost = et_passkit.measure(module, calibration[0], args.target, **options)
        with et_passkit.simulator(edge) as simulator:
            found = torch.cat([simulator(one) for one in x.split(1)]).argmax(1)
        return f"{(found == labels).float().mean():.1%} in {cost.estimate:,.0f} {cost.unit}"

    for preset in args.presets:
        options = {"quantizer": preset, "calibration": calibration}
        student = et_passkit.prepare_qat(model, calibration[0], args.target, **options)
        after = shipped(train(student, data, epochs=4, rate=1e-3))
        print(f"{preset}: {shipped(model, **options)} after calibration, {after} after training")


if __name__ == "__main__":
    main()
