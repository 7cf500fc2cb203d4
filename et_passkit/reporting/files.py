"""Write files and folders so that a failure, or Ctrl-C, leaves what was there."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from et_passkit.contracts.errors import PasskitError


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A path to make a file or folder at. It replaces the destination if the block succeeds."""
    require_replaceable(destination)
    destination = destination.resolve()
    with tempfile.TemporaryDirectory(prefix=".et-passkit-", dir=destination.parent) as folder:
        draft = Path(folder, destination.name)
        yield draft
        draft.replace(destination)


def require_replaceable(path: Path) -> None:
    """Refuse a path at which renaming a finished draft would fail, or destroy something."""
    problem = None
    if path.is_dir():
        problem = "it is a folder"
    elif path.exists() and not path.is_file():
        problem = "it is a pipe or a device"
    elif not path.resolve().parent.is_dir():
        problem = f"there is no folder {path.parent}"
    if problem:
        raise PasskitError(f"{path} cannot be written: {problem}. Choose another path.")


def is_same_file(first: Path, second: Path) -> bool:
    """Under any spelling: links of both kinds, and letter case where the file system ignores it."""
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()
