"""Write files and folders so that a failure, or Ctrl-C, leaves what was there."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A path to make a file or folder at. It replaces the destination if the block succeeds."""
    destination = destination.resolve()
    with tempfile.TemporaryDirectory(prefix=".et-passkit-", dir=destination.parent) as folder:
        draft = Path(folder, destination.name)
        yield draft
        draft.replace(destination)
