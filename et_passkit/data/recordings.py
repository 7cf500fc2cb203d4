"""The reader ``recordings``: sound files as batches for a model that takes a waveform."""

from __future__ import annotations

from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from scipy import signal
from torch import Tensor
from torch.export import ExportedProgram

from et_passkit.contracts.errors import PasskitError
from et_passkit.data.calls import Call, only_tensor
from et_passkit.data.labels import ClassFolders
from et_passkit.data.samples import Samples, of_kind
from et_passkit.toolchain.parts import Reader

_MOST_VALUES = 2**26  # A quarter of a gigabyte, or 70 minutes at 16 kHz.


class RecordingReader(Reader):
    """Each file is cut into windows of the model's length, in order. Silence fills the last.

    The model takes floats from -1 to 1, or int16: samples alone, a batch of them, or a batch with
    one or two channels before or after them. Channels that it lacks are averaged. More than 70
    minutes at 16 kHz are refused.

    Options:
        sample_rate: The model's. Without it, all files must have that rate.
        classes: A text file with the classes in the model's order, one on each line.
    """

    suffixes = (".flac", ".wav")
    options = MappingProxyType({"sample_rate": 0, "classes": None})

    def read(self, path: Path, program: ExportedProgram, **options: Any) -> Samples:
        example, call_with = only_tensor(Call(*program.example_inputs), "Recordings")
        size, channels, length, is_interleaved = _layout(example)
        if not (files := of_kind(path, self.suffixes)):
            raise PasskitError("it holds no WAV or FLAC file. Give some.")
        rate = _rate(files, options["sample_rate"], channels)
        windows = [_windows(file, rate, channels, length) for file in files]
        sources = [file for file, own in zip(files, windows, strict=True) for _ in own]
        sound = torch.cat(windows).mT if is_interleaved else torch.cat(windows)
        if example.dtype == torch.int16:
            sound = (sound * 2**15).round().clamp(-(2**15), 2**15 - 1)

        def batch_of(rows: Tensor) -> Call:
            return call_with(torch.empty_like(example).copy_(sound[rows].reshape(example.shape)))

        summary = (
            f"{len(files):,} recording{'s' * (len(files) > 1)} in {path}, at {rate:,} Hz, as "
            f"{len(sources):,} windows of {length:,} samples."
        )
        classes = ClassFolders.of(files, path, options["classes"])
        return Samples.gathered(sources, size, batch_of, classes, summary)


def _layout(example: Tensor) -> tuple[int, int, int, bool]:
    """The batch size, the channels, the length, and whether channels come last."""
    if example.is_floating_point() or example.dtype == torch.int16:
        match tuple(example.shape):
            case (length,):
                return 1, 1, length, False
            case (size, length):
                return size, 1, length, False
            case (size, 1 | 2 as channels, length):
                return size, channels, length, False
            case (size, length, 1 | 2 as channels):
                return size, channels, length, True
    raise PasskitError(
        f"the model takes {example.dtype}{list(example.shape)}, which is no waveform of floats or "
        "int16 with one or two channels. For features such as a spectrogram, give arrays."
    )


def _rate(files: list[Path], wanted: int, channels: int) -> int:
    """This reads only the headers."""
    import soundfile

    try:
        headers = [soundfile.info(file) for file in files]
    except soundfile.LibsndfileError as error:
        raise PasskitError(f"{str(error).rstrip('.')}. Remove or repair that file.") from error
    rates = sorted({header.samplerate for header in headers})
    if wanted < 0 or (not wanted and len(rates) > 1):
        raise PasskitError(
            f"its files have {' and '.join(map(str, rates))} Hz. Give the model's rate in the "
            "reader option sample_rate."
        )
    seconds = sum(header.duration for header in headers)
    if seconds > (most := _MOST_VALUES / channels / (wanted or rates[0])):
        raise PasskitError(
            f"it has {seconds / 60:,.0f} minutes of sound, above the limit of {most / 60:,.0f}. "
            "Give fewer files."
        )
    return wanted or rates[0]


def windows_of(file: Path, rate: int, channels: int, length: int) -> Tensor:
    """Of one recording, as (windows, channels, length)."""
    return _windows(file, _rate([file], rate, channels), channels, length)


def _windows(file: Path, rate: int, channels: int, length: int) -> Tensor:
    import soundfile

    sound, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    if not len(sound):
        raise PasskitError(f"{file} has no sound. Remove it.")
    if sound.shape[1] != channels:
        sound = sound.mean(1, keepdims=True).repeat(channels, 1)
    sound = signal.resample_poly(sound, rate, own_rate)
    sound = np.pad(sound, ((0, -len(sound) % length), (0, 0)))
    return torch.from_numpy(sound).view(-1, length, channels).mT
