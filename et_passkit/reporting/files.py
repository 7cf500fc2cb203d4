"""Write files and folders so that a failure, or Ctrl-C, leaves what was there."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from et_passkit.contracts.errors import PasskitError

MARK = "Written by et-passkit, which replaces it without asking."
"""In the first line of each file of a folder that may be written again."""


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


def write_together(files: Mapping[Path, bytes]) -> None:
    """All of them or none. A folder that holds one is made, if its own parent exists."""
    with ExitStack() as together:
        for path, content in files.items():
            path.parent.mkdir(exist_ok=True)
            together.enter_context(staged(path)).write_bytes(content)


def require_ours(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder in which writing these files would replace one of the user's."""
    if not folder.is_dir():
        if folder.exists():
            raise PasskitError(f"{folder} cannot be written: it is no folder. Choose another path.")
        require_replaceable(folder)
    for path in (folder / name for name in names if (folder / name).exists()):
        require_replaceable(path)
        with path.open("rb") as file:
            if MARK.encode() not in file.readline():
                raise PasskitError(
                    f"{path} is not et-passkit's. Move it, or choose another folder."
                )


def is_same_file(first: Path, second: Path) -> bool:
    """Under any spelling: links of both kinds, and letter case where the file system ignores it."""
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()
