"""A folder of photographs as batches for a model that takes one image."""

from __future__ import annotations

import functools
import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.export import ExportedProgram

from et_passkit.contracts.errors import PasskitError
from et_passkit.data.calls import Call, as_call
from et_passkit.data.files import files_in, is_hidden
from et_passkit.engine.internals import pytree
from et_passkit.toolchain.parts import Reader

_MOST_PHOTOGRAPHS = 1000
_MODES = {1: "L", 3: "RGB"}
_NAMES_SHOWN = 3


class Photographs(list[Call]):
    """Batches for ``calibration`` or ``validation``. As text, it says how they were made."""

    summary = ""

    def __str__(self) -> str:
        return self.summary


class PhotographReader(Reader):
    suffixes = ".avif .bmp .gif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()
    options = MappingProxyType({"mean": 0.0, "std": 1.0})

    def read(self, path: Path, program: ExportedProgram, **options: Any) -> Photographs:
        return load_photographs(path, Call(*program.example_inputs), **options)


@dataclass(frozen=True)
class _Frame:
    """How the model wants an image. ``axis`` is that of the channels, in one image."""

    channels: int
    height: int
    width: int
    axis: int

    @classmethod
    def of(cls, example: Tensor) -> _Frame:
        sizes = tuple(example.shape[-3:])
        if example.dim() in (3, 4) and sizes[0] in _MODES:
            return cls(sizes[0], sizes[1], sizes[2], axis=0)
        if example.dim() in (3, 4) and sizes[2] in _MODES:
            return cls(sizes[2], sizes[0], sizes[1], axis=2)
        raise PasskitError(
            f"The model takes {list(example.shape)}, which is no image of 1 or 3 channels. "
            "Give arrays instead of photographs."
        )


def load_photographs(
    folder: str | PathLike[str],
    inputs: Any,
    *,
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
) -> Photographs:
    """The photographs in a folder and below it, as batches like the example ``inputs``.

    Each is turned upright, scaled until it covers the model's image, and cropped about its centre.

    Args:
        mean: Subtracted from pixels between 0 and 1, which are then divided by ``std``. Give one
            number, or one for each channel. An input of uint8 gets the pixels as they are.
    """
    leaves, tree = pytree.tree_flatten(as_call(inputs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if len(tensors) != 1:
        raise PasskitError(
            f"Photographs suit a model with one input, and this has {len(tensors)}. Give arrays."
        )
    frame, (example,) = _Frame.of(tensors[0]), tensors
    scaling = _checked_scaling(mean, std, frame.channels, example.dtype)
    pictures, skipped, total = _pictures(Path(folder), frame)
    pixels = torch.stack(pictures)
    if example.is_floating_point():
        pixels = (pixels / 255 - scaling[0]) / scaling[1]
    images = pixels.movedim(3, frame.axis + 1).to(example.dtype)
    size = len(example) if example.dim() == 4 else 1
    rows = torch.arange(math.ceil(len(images) / size) * size) % len(images)
    batches = Photographs()
    for part in rows.split(size):  # The last is filled up with the first photographs.
        batch = torch.empty_like(example).copy_(images[part].reshape(example.shape))
        batches.append(pytree.tree_unflatten([batch if x is example else x for x in leaves], tree))
    batches.summary = _summary(folder, len(pictures), total, skipped, frame, scaling, example.dtype)
    return batches


def _checked_scaling(mean: Any, std: Any, channels: int, dtype: torch.dtype) -> list[Tensor]:
    scaling = [torch.tensor(numbers, dtype=torch.float32).flatten() for numbers in (mean, std)]
    for name, numbers in zip(("mean", "std"), scaling, strict=True):
        if len(numbers) not in (1, channels):
            raise PasskitError(
                f"{name} has {len(numbers)} numbers, and the image {channels} channels. Give one "
                "number, or one for each channel."
            )
        if not (numbers.abs() <= 1).all():
            raise PasskitError(
                f"{name} is {_listed(numbers)}, but pixels go from 0 to 1. Divide it by 255."
            )
    if not (scaling[1] > 0).all():
        raise PasskitError(f"std is {_listed(scaling[1])}. Give numbers above zero.")
    is_plain = not scaling[0].any() and bool((scaling[1] == 1).all())
    if not dtype.is_floating_point and not (dtype == torch.uint8 and is_plain):
        raise PasskitError(
            f"The model takes {dtype}. Photographs become floats, or uint8 without mean and std."
        )
    return scaling


def _pictures(folder: Path, frame: _Frame) -> tuple[list[Tensor], list[Path], int]:
    """Also the files that are none, and how many photographs there are in all."""
    if not folder.is_dir():
        raise PasskitError(f"There is no folder {folder}. Check the path.")
    files = files_in(folder)
    files.sort(key=lambda file: (unicodedata.normalize("NFC", str(file)).casefold(), file))
    shown = (file for file in files if not is_hidden(file, folder))
    found = [file for file in shown if _read(file, None) is not None]
    chosen = found[:: math.ceil(len(found) / _MOST_PHOTOGRAPHS) or 1]
    read = {file: _read(file, frame) for file in chosen}
    usable = {*found} - {file for file, picture in read.items() if picture is None}
    if not usable:
        raise PasskitError(
            f"None of the {len(files)} files in {folder} is a photograph that can be read. Give "
            "a folder of JPEG, PNG, WebP, BMP or TIFF files."
        )
    pictures = [picture for picture in read.values() if picture is not None]
    return pictures, [file for file in files if file not in usable], len(usable)


def _read(file: Path, frame: _Frame | None) -> Any:
    """None for what is no image, or a damaged one. Without a frame, only its header is read."""
    try:
        with Image.open(file, formats=_formats()) as image:
            return _fitted(_in_bytes(image, file), frame) if frame else file
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return None


@functools.cache
def _formats() -> list[str]:
    """Pillow knows more, but would take a PostScript file to Ghostscript."""
    known = set(Image.registered_extensions().values())
    return sorted(known & {"AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP"})


def _in_bytes(stored: Image.Image, file: Path) -> Image.Image:
    """Upright. Pillow's convert would clip wider pixels, not scale them."""
    image = ImageOps.exif_transpose(stored)
    if not image.mode.startswith(("I", "F")):
        return image
    pixels = np.asarray(image) / (1 if image.mode == "F" else 65535)
    if (image.mode, stored.format) == ("I", "TIFF") or not ((pixels >= 0) & (pixels <= 1)).all():
        raise PasskitError(
            f"{file} has pixels of 32 bits, and no way to say which value is white. Save it with 8 "
            "or 16 bits or as floats from 0 to 1, or give arrays."
        )
    return Image.fromarray((pixels * 255).round().astype(np.uint8))


def _fitted(image: Image.Image, frame: _Frame) -> Tensor:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    size = frame.width, frame.height
    image = ImageOps.fit(image.convert(_MODES[frame.channels]), size, Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image)).view(frame.height, frame.width, frame.channels)


def _summary(
    folder: Any,
    count: int,
    total: int,
    skipped: list[Path],
    frame: _Frame,
    scaling: list[Tensor],
    dtype: torch.dtype,
) -> str:
    amount = f"{count:,}" if count == total else f"{count:,} of {total:,}"
    colours = "RGB" if frame.channels == 3 else "grey"
    values = f"(pixel / 255 - {_listed(scaling[0])}) / {_listed(scaling[1])}"
    text = (
        f"{amount} photograph{'s' * (total > 1)} in {folder}, upright, scaled and cropped to "
        f"{frame.width}x{frame.height} {colours}, "
        f"as {values if dtype.is_floating_point else 'bytes'}."
    )
    names = ", ".join(file.name for file in skipped[:_NAMES_SHOWN])
    names += f" and {len(skipped) - _NAMES_SHOWN:,} more" * (len(skipped) > _NAMES_SHOWN)
    return f"{text} Skipped, as hidden, damaged or no image: {names}." if skipped else text


def _listed(numbers: Tensor) -> str:
    return ",".join(f"{number:.4g}" for number in numbers.tolist())
