"""A folder of photographs as batches for a model that takes one image."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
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
from et_passkit.data.calls import Call, as_call, only_tensor
from et_passkit.data.files import is_hidden
from et_passkit.data.labels import ClassFolders
from et_passkit.data.preprocessing import Frame, Preprocessing
from et_passkit.data.samples import Samples, in_order
from et_passkit.toolchain.parts import Reader

Fit = Callable[[Image.Image], Tensor]

_MOST_PHOTOGRAPHS = 1000
_NAMES_SHOWN = 3


class Photographs(Samples):
    """Batches for ``calibration`` or ``validation``. As text, it says how they were made."""


class PhotographReader(Reader):
    """For a model that takes one image of 1 or 3 channels, in either order of axes.

    Each is turned as its EXIF says, scaled until it covers the image, and cropped about its centre.
    Transparent pixels become white. Pixels of 16 bits and floats from 0 to 1 are scaled, and other
    pixels of 32 bits are refused. Damaged and other files, HEIC among them, are skipped and named.
    Of more than 1,000 photographs, every second, or third and so on, is taken.

    Options:
        mean, std: Applied to pixels from 0 to 1. An input of uint8 gets the pixels as they are.
        preprocessing: ``timm:NAME`` or ``torchvision:WEIGHTS``, for that model's own resize, crop,
            mean and std, at the example's size. It needs the library, and no weights.
        classes: A text file with the classes in the model's order, one on each line.
    """

    suffixes = ".avif .bmp .gif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()
    options = MappingProxyType({"mean": 0.0, "std": 1.0, "preprocessing": None, "classes": None})

    def read(self, path: Path, program: ExportedProgram, **options: Any) -> Photographs:
        return load_photographs(path, Call(*program.example_inputs), **options)


def load_photographs(
    folder: str | PathLike[str],
    inputs: Any,
    *,
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    preprocessing: str | None = None,
    classes: str | PathLike[str] | None = None,
) -> Photographs:
    """The photographs in a folder and below it, as batches like the example ``inputs``.

    Each is turned upright, scaled until it covers the model's image, and cropped about its centre.
    If all lie in folders, those are their classes.

    Args:
        mean: Subtracted from pixels between 0 and 1, which are then divided by ``std``. Give one
            number, or one for each channel. An input of uint8 gets the pixels as they are.
        preprocessing: ``"timm:NAME"`` or ``"torchvision:WEIGHTS"``, for that model's own crop,
            mean and std.
        classes: A text file with the classes in the model's order, one on each line.
    """
    example, call_with = only_tensor(as_call(inputs), "Photographs")
    if (frame := Frame.of(example)) is None:
        raise PasskitError(
            f"The model takes {list(example.shape)}, which is no image of 1 or 3 channels. "
            "Give arrays instead of photographs."
        )
    steps, is_float = Preprocessing.of(frame, mean, std, preprocessing), example.is_floating_point()
    if not is_float and not (example.dtype == torch.uint8 and (steps.is_plain or preprocessing)):
        raise PasskitError(
            f"The model takes {example.dtype}. Photographs become floats, or uint8 without mean "
            "and std."
        )
    pictures, skipped, usable = _pictures(Path(folder), partial(_fitted, frame, steps))
    pixels = torch.stack(list(pictures.values()))

    def batch_of(rows: Tensor) -> Call:
        images = (pixels[rows] / 255 - steps.mean) / steps.std if is_float else pixels[rows]
        images = images.movedim(3, frame.axis + 1).reshape(example.shape)
        return call_with(torch.empty_like(example).copy_(images))

    total = len(usable)
    amount = f"{len(pictures):,}" + f" of {total:,}" * (len(pictures) < total)
    summary = (
        f"{amount} photograph{'s' * (total > 1)} in {folder}, upright, scaled and cropped to "
        f"{frame.width}x{frame.height} {'RGB' if frame.channels == 3 else 'grey'}"
        f"{f' as {steps.owner} does' * bool(steps.owner)}, as {steps if is_float else 'bytes'}."
    )
    labelled = ClassFolders.of(usable, Path(folder), classes)
    size = len(example) if example.dim() == 4 else 1
    return Photographs.gathered(list(pictures), size, batch_of, labelled, summary + _told(skipped))


def _pictures(folder: Path, fit: Fit) -> tuple[dict[Path, Tensor], list[Path], list[Path]]:
    """Those that are used, the files that are no photographs, and all that are."""
    if not folder.is_dir():
        raise PasskitError(f"There is no folder {folder}. Check the path.")
    files = in_order(folder)
    shown = (file for file in files if not is_hidden(file, folder))
    found = [file for file in shown if _read(file, None) is not None]
    chosen = found[:: math.ceil(len(found) / _MOST_PHOTOGRAPHS) or 1]
    read = {file: _read(file, fit) for file in chosen}
    usable = {*found} - {file for file, picture in read.items() if picture is None}
    if not usable:
        raise PasskitError(
            f"None of the {len(files)} files in {folder} is a photograph that can be read. Give "
            "a folder of JPEG, PNG, WebP, BMP or TIFF files."
        )
    pictures = {file: picture for file, picture in read.items() if picture is not None}
    return pictures, [file for file in files if file not in usable], sorted(usable)


def _read(file: Path, fit: Fit | None) -> Any:
    """None for what is no image, or a damaged one. Without ``fit``, only its header is read."""
    try:
        with Image.open(file, formats=_formats()) as image:
            return fit(_in_bytes(image, file)) if fit else file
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


def _fitted(frame: Frame, steps: Preprocessing, image: Image.Image) -> Tensor:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.array(steps.fit(image.convert(frame.mode)))
    return torch.from_numpy(pixels).view(frame.height, frame.width, frame.channels)


def _told(skipped: list[Path]) -> str:
    names = ", ".join(file.name for file in skipped[:_NAMES_SHOWN])
    names += f" and {len(skipped) - _NAMES_SHOWN:,} more" * (len(skipped) > _NAMES_SHOWN)
    return f" Skipped, as hidden, damaged or no image: {names}." if skipped else ""
