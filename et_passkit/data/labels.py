"""The right answers for some batches: from the batches themselves, or from class folders."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from et_passkit.contracts.errors import PasskitError, did_you_mean
from et_passkit.contracts.spec import canonical
from et_passkit.engine.internals import pytree

NO_LABEL = -1
"""For a row that only fills up a batch."""

_KEYS = ("label", "labels")


@dataclass(frozen=True)
class Labels:
    """One entry for each batch.

    Attributes:
        folders: How many there were, if their order alone has numbered the classes.
    """

    batches: Sequence[Any]
    folders: int | None = None

    def at(self, indices: Sequence[int]) -> Labels:
        return replace(self, batches=[self.batches[k] for k in indices])


def without_label(batch: Any, inputs: int) -> tuple[Any, Any]:
    """A batch's inputs and its label, or None. The model has so many flat ``inputs``."""
    if len(pytree.tree_leaves(batch)) <= inputs:
        return batch, None
    if isinstance(batch, Mapping):
        key = next((key for key in batch if canonical(str(key)) in _KEYS), None)
        return {k: item for k, item in batch.items() if k != key}, batch.get(key)
    if type(batch) not in (tuple, list) or not all(map(_is_label, pytree.tree_leaves(batch[-1]))):
        return batch, None
    is_pair = len(batch) == 2 and isinstance(batch[0], tuple | list | Mapping)
    return batch[0] if is_pair else batch[:-1], pytree.tree_map(_own, batch[-1])


@dataclass(frozen=True)
class ClassFolders:
    """``numbers`` has each file's class. ``counted`` is as `Labels.folders`."""

    numbers: Mapping[Path, int]
    how: str
    counted: int | None = None

    @classmethod
    def of(
        cls, files: Sequence[Path], folder: Path, classes: str | PathLike[str] | None
    ) -> ClassFolders | None:
        """None unless each file lies below a folder of its class. ``classes`` is a list's file."""
        paths = {file: file.relative_to(folder).parts for file in files}
        if loose := [file for file, parts in paths.items() if len(parts) < 2]:
            if classes:
                raise PasskitError(f"{loose[0]} lies in no class's folder. Move it into one.")
            return None
        names = sorted({parts[0] for parts in paths.values()}, key=_composed)
        if classes:
            numbers, how, counted = _listed(names, Path(classes)), f"their lines in {classes}", None
        elif all(name.strip().isdecimal() for name in names):
            numbers, how, counted = {name: int(name) for name in names}, "their names", None
        else:
            numbers = {name: number for number, name in enumerate(names)}
            how, counted = "the order of their names", len(names)
        by_file = {file: numbers[parts[0]] for file, parts in paths.items()}
        return cls(by_file, f"Labelled by {len(names):,} folders, numbered by {how}.", counted)


def _listed(names: Sequence[str], file: Path) -> dict[str, int]:
    """A line is a class's name, or begins with it and a space, as ImageNet's lists do."""
    try:
        lines = [_folded(line) for line in file.read_text("utf-8-sig").strip().splitlines()]
    except (OSError, UnicodeError) as error:
        raise PasskitError(
            f"The classes {file} cannot be read ({error}). Give UTF-8 text, a name on each line."
        ) from error
    numbers, first_words = {}, [next(iter(line.split()), "") for line in lines]
    for name in names:
        wanted = _folded(name)
        places = [k for k, line in enumerate(lines) if line == wanted]
        places = places or [k for k, word in enumerate(first_words) if word == wanted]
        if len(places) != 1:
            problem = "more than once" if places else f"nowhere.{did_you_mean(wanted, lines)}"
            raise PasskitError(
                f"The folder {name!r} stands in {file} {problem.rstrip('.')}. Give it one line."
            )
        numbers[name] = places[0]
    return numbers


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _folded(name: str) -> str:
    return canonical(unicodedata.normalize("NFKC", name))  # Also for a space that does not break.


def _is_label(item: Any) -> bool:
    """Floats are more likely an input too many."""
    if isinstance(item, torch.Tensor):
        return not item.is_floating_point()
    return isinstance(item, int | str | np.integer) or (
        isinstance(item, np.ndarray) and item.dtype.kind in "iu"
    )


def _own(item: Any) -> Any:
    """A loader may refill the same tensor."""
    return item.clone() if isinstance(item, torch.Tensor) else item
