"""Choose the reader for a file or a folder, and call it."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from torch.export import ExportedProgram

from et_passkit.contracts.errors import PasskitError, describe, did_you_mean
from et_passkit.data.calls import Call, checked_calls
from et_passkit.planning.discovery import HOST
from et_passkit.planning.parts import Parts
from et_passkit.toolchain.parts import Reader


def files_in(path: Path) -> list[Path]:
    """A file, or those in a folder and below it that are not hidden."""
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [file for file in found if file.is_file() and (file == path or file.name[0] != ".")]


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
    ) -> Sequence[Call]:
        program = copy.copy(program)
        program.example_inputs = tuple(example)
        try:
            batches = itertools.chain.from_iterable(self._read(p, program, purpose) for p in paths)
            return checked_calls(program, example, batches, purpose)
        except Exception as error:
            names = ", ".join(map(str, paths))
            message = f"The {purpose} data {names} cannot be used: {describe(error)}"
            raise PasskitError(message) from error

    def require_used(self, options: Iterable[str]) -> None:
        if unused := sorted(set(options) - self._known):
            raise PasskitError(
                f"The data has no reader with the option {unused[0]!r}."
                f"{did_you_mean(unused[0], self._known)} Leave it out: mean and std, for one, are "
                "for a folder of photographs."
            )

    def _read(self, path: Path, program: ExportedProgram, purpose: str) -> Iterable[Any]:
        if not path.exists():
            raise PasskitError("it is no file or folder. Check the path.")
        reader: Reader = self.parts.build("reader", self.reader or self._commonest(path))
        self._known.update(reader.options)
        options = {key: self._setting(key, usual) for key, usual in reader.options.items()}
        batches = reader.read(path, program, **options)
        self.notes += [f"{purpose}: {batches.summary}"] if hasattr(batches, "summary") else []
        return batches

    def _setting(self, key: str, usual: Any) -> Any:
        """Text, as a command line gives it, is read as the default's type."""
        setting = self.options.get(key, usual)
        is_typed = isinstance(setting, str) and isinstance(usual, int | float)
        return msgspec.convert(setting.strip(), type(usual), strict=False) if is_typed else setting

    def _commonest(self, path: Path) -> str:
        """In a folder, the commonest kind of file is the data. The host's readers win a tie."""
        found, offers = (
            [file.suffix.lower() for file in files_in(path)],
            self.parts.offers["reader"],
        )
        taken = {name: self.parts.build("reader", name).suffixes for name in offers}
        counts = {name: sum(suffix in own for suffix in found) for name, own in taken.items()}
        first, *rivals = (name for name, count in counts.items() if count == max(counts.values()))
        if not counts[first] and path.is_file():
            kinds = " ".join(sorted({suffix for own in taken.values() for suffix in own}))
            raise PasskitError(
                f"its kind of file is unknown. Name a reader, or give one of {kinds}"
            )
        if rivals and offers[first].distribution != HOST:
            raise PasskitError(f"the readers {first} and {rivals[0]} both take it. Name one.")
        return first
