"""``--calibration`` and ``--validation``: which method gets which file or folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from et_passkit.cli.models import Model
from et_passkit.contracts.errors import PasskitError

_ARRAY_FILES = (".npy", ".npz", ".pt", ".pth")


@dataclass(frozen=True)
class Source:
    """``method`` is empty where the user named none."""

    method: str
    path: Path

    @classmethod
    def parse(cls, text: str) -> Source:
        method, equals, rest = text.partition("=")
        is_named = equals and method.strip().isidentifier() and not Path(text).exists()
        return cls(method.strip(), Path(rest).expanduser()) if is_named else cls("", Path(text))


@dataclass(frozen=True)
class Data:
    """A saved plan's scaling may go unused, if other data is given."""

    calibration: Sequence[Source]
    validation: Sequence[Source]
    mean: Sequence[float]
    std: Sequence[float]
    has_saved_scaling: bool = False

    @property
    def sources(self) -> dict[str, Sequence[Source]]:
        given = {"calibration": self.calibration, "validation": self.validation}
        return {purpose: sources for purpose, sources in given.items() if sources}

    def check(self) -> None:
        for purpose, sources in self.sources.items():
            for path in (source.path for source in sources):
                if not (path.is_file() or path.is_dir()):
                    raise PasskitError(
                        f"The {purpose} data {path} is no file or folder. Check the path."
                    )

    def load(self, model: Model) -> tuple[dict[str, Any], list[str]]:
        """`lower`'s arguments, and what was done to the photographs."""
        from et_passkit.cli.calibration import load_calibration
        from et_passkit.quantization.calibration import Call
        from et_passkit.quantization.photographs import load_photographs

        scaling = {"mean": self.mean or 0.0, "std": self.std or 1.0}
        options, notes = {}, []
        for purpose, sources in self.sources.items():
            batches: dict[str, list[Any]] = {}
            for source in sources:
                program = model.methods[name := _method_of(source, model, purpose)]
                arrays = _array_files(source.path)
                found = [
                    call for file in arrays for call in load_calibration(file, program, purpose)
                ]
                if not arrays:
                    found = load_photographs(source.path, Call(*program.example_inputs), **scaling)
                    notes.append(f"{purpose}: {found}")
                batches.setdefault(name, []).extend(found)
            options[purpose] = model.each(batches)
        if (self.mean or self.std) and not (notes or self.has_saved_scaling):
            raise PasskitError("--mean and --std are for a folder of photographs. Leave them out.")
        return options, notes


def _method_of(source: Source, model: Model, purpose: str) -> str:
    names = list(model.methods)
    if source.method in names or (len(names) == 1 and not source.method):
        return source.method or names[0]
    raise PasskitError(
        f"The model's methods are {', '.join(names)}. Say which takes {source.path}, as in "
        f"--{purpose} {names[0]}=PATH."
    )


def _array_files(path: Path) -> list[Path]:
    """In a folder, the commoner kind of file is the data, and the other is stray."""
    from PIL import Image

    if not path.is_dir():
        return [path]
    files = sorted(f for f in path.rglob("*") if f.is_file() and not f.name.startswith("."))
    arrays = [file for file in files if file.suffix.lower() in _ARRAY_FILES]
    pictures = sum(file.suffix.lower() in Image.registered_extensions() for file in files)
    return arrays if len(arrays) > pictures else []
