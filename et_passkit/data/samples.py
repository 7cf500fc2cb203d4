"""What the readers of folders share: which files count, and samples gathered into batches."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from et_passkit.data.calls import Call
from et_passkit.data.files import files_in, is_hidden
from et_passkit.data.labels import NO_LABEL, ClassFolders, Labels


class Samples(list[Call]):
    """Batches for ``calibration`` or ``validation``. As text, it says how they were made."""

    summary = ""
    labels: Labels | None = None

    @classmethod
    def gathered(
        cls,
        sources: Sequence[Path],
        size: int,
        batch_of: Callable[[Tensor], Call],
        classes: ClassFolders | None,
        summary: str,
    ) -> Self:
        """``sources`` has each sample's file. The last batch is filled up with the first ones."""
        places = torch.arange(math.ceil(len(sources) / size) * size)
        batches = cls(map(batch_of, (places % len(sources)).split(size)))
        batches.summary = f"{summary} {classes.how}" if classes else summary
        if classes:
            numbers = [classes.numbers[file] for file in sources]
            filled = torch.tensor(numbers + [NO_LABEL] * (len(places) - len(sources)))
            batches.labels = Labels(filled.split(size), classes.counted)
        return batches

    def __str__(self) -> str:
        return self.summary


def in_order(path: Path) -> list[Path]:
    """All files, in an order that no file system's letter case or accents change."""

    def key(file: Path) -> tuple[Any, ...]:
        return unicodedata.normalize("NFC", str(file)).casefold(), file

    return sorted(files_in(path), key=key)


def of_kind(path: Path, suffixes: Collection[str]) -> list[Path]:
    """A file that was named itself counts, whatever its suffix."""
    shown = (file for file in in_order(path) if not is_hidden(file, path))
    return [file for file in shown if file == path or file.suffix.lower() in suffixes]
