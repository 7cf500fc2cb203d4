"""Choose the reader for a file or a folder, and call it."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from torch.export import ExportedProgram

from et_passkit.contracts.errors import PasskitError, describe, did_you_mean
from et_passkit.data.calls import Call, checked_calls, on_disk
from et_passkit.data.labels import Labels
from et_passkit.planning.discovery import HOST
from et_passkit.planning.parts import Parts
from et_passkit.toolchain.parts import Reader


def files_in(path: Path) -> list[Path]:
    """A file, or all in a folder and below it. A linked folder counts, once."""
    found, visited = [] if path.is_dir() else [path], set()
    for folder, inner, names in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            inner.clear()
        else:
            visited.add(real)
            inner.sort()
            found += filter(Path.is_file, (Path(folder, name) for name in names))
    return sorted(found)


def is_hidden(file: Path, folder: Path) -> bool:
    """A desktop keeps thumbnails and its bin in hidden folders."""
    return any(part.startswith(".") for part in file.relative_to(folder).parts)


def typed_like(setting: Any, usual: Any) -> Any:
    """Text, as a command line gives it, is read as the default's type."""
    if not (isinstance(setting, str) and isinstance(usual, int | float)):
        return setting
    try:
        return msgspec.convert(setting.strip(), type(usual), strict=False)
    except msgspec.ValidationError as error:
        raise PasskitError(f"The setting {setting!r} does not fit ({error}).") from error


@dataclass
class Files:
    """Reads the data of one lowering. Each reader gets those of the ``options`` that it has.

    Attributes:
        notes: What the readers have said of their batches.
    """

    parts: Parts
    reader: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _known: set[str] = field(default_factory=set)

    def read(
        self, paths: Sequence[Path], program: ExportedProgram, example: Call, purpose: str
    ) -> tuple[Sequence[Call], Labels | None]:
        program = copy.copy(program)
        program.example_inputs = tuple(example)
        try:
            sources = [self._read(path, program, purpose) for path in paths]
            calls, labels = checked_calls(program, example, sources, purpose)
            return on_disk(calls) if isinstance(calls, list) else calls, labels
        except Exception as error:
            names = ", ".join(map(str, paths))
            message = f"The {purpose} data {names} cannot be used: {describe(error)}"
            raise PasskitError(message) from error

    def require_used(self, options: Iterable[str]) -> None:
        if unused := sorted(set(options) - self._known):
            raise PasskitError(
                f"The data has no reader with the option {unused[0]!r}."
                f"{did_you_mean(unused[0], self._known)} Leave it out: mean and std, for one, are "
                "for photographs and bytes."
            )

    def _read(self, path: Path, program: ExportedProgram, purpose: str) -> Iterable[Any]:
        if not path.exists():
            raise PasskitError("it is no file or folder. Check the path.")
        reader: Reader = self.parts.build("reader", self.reader or self._reader_for(path))
        reader.purpose, defaults = purpose, reader.options.items()
        options = {key: typed_like(self.options.get(key, usual), usual) for key, usual in defaults}
        batches = reader.read(path, program, **options)
        self._known |= options.keys() - getattr(batches, "unused_options", ())
        self.notes += [f"{purpose}: {batches.summary}"] if hasattr(batches, "summary") else []
        return batches

    def _reader_for(self, path: Path) -> str:
        """A plugin's is chosen only where the host has none, so installing it changes nothing."""
        found = {file.suffix.lower() for file in files_in(path) if not is_hidden(file, path)}
        offers = self.parts.offers["reader"]
        readers = {name: self.parts.build("reader", name) for name in offers}
        taken = {name: reader.suffixes for name, reader in readers.items()}
        able = [name for name in offers if not found.isdisjoint(taken[name])]
        able = [name for name in able if not readers[name].is_last_resort] or able
        able = [name for name in able if offers[name].distribution == HOST] or able
        if not able and path.is_file():
            kinds = " ".join(sorted({suffix for own in taken.values() for suffix in own}))
            raise PasskitError(
                f"its kind of file is unknown. Name a reader, or give one of {kinds}"
            )
        if len(able) > 1:
            raise PasskitError(
                f"it has files for the readers {able[0]} and {able[1]}. Give each kind a folder, "
                "or name the one to read with reader= or --reader."
            )
        return next(iter(able or offers))
