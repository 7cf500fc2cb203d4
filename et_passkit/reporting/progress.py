"""Tell the user how far a long job has come."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[str, int, int], None]
"""``progress(label, done, total)``"""


@contextmanager
def reporter(progress: bool | Progress) -> Iterator[Progress]:
    """The caller's function, or a bar that is drawn if stderr is a terminal."""
    if callable(progress):
        yield progress
        return
    # Imported here, because rich takes longer to import than a plan takes to make.
    from rich import console
    from rich import progress as bars

    if not (progress and console.Console(stderr=True).is_terminal):
        yield lambda label, done, total: None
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
