"""Tell the user how far a long job has come."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TextIO

Progress = Callable[[str, int, int], None]
"""``progress(label, done, total)``"""


def silent(label: str, done: int, total: int) -> None:
    """The progress that shows nothing."""


def narrate(log: TextIO, label: str, done: int, total: int) -> None:
    """A line for each tenth of the work, which suits a pipe or a file."""
    if total > 1 and done * 10 % total < 10:
        print(f"{label}: {done} of {total}", file=log, flush=True)


@contextmanager
def reporter(progress: bool | Progress, is_long: bool = False) -> Iterator[Progress]:
    """The caller's function, or a bar that is drawn if stderr is a terminal.

    Work that ``is_long`` writes lines to any other stderr.
    """
    if callable(progress):
        yield progress
        return
    # Imported here, because rich takes longer to import than a plan takes to make.
    from rich import console
    from rich import progress as bars

    if not (progress and console.Console(stderr=True).is_terminal):
        yield partial(narrate, sys.stderr) if progress and is_long else silent
        return
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn()
    with (
        os.fdopen(os.dup(2), "w") as screen,  # A toolchain may capture stderr for its log.
        bars.Progress(
            *columns,
            bars.TimeElapsedColumn(),
            console=console.Console(file=screen),
            transient=True,
            redirect_stderr=False,
        ) as bar,
    ):
        task = bar.add_task("Lowering", total=None)
        yield lambda label, done, total: bar.update(
            task, description=label, completed=done, total=total
        )
