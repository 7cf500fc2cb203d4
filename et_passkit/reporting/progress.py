"""Tell the user how far a long job has come."""

from __future__ import annotations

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

    screen = console.Console(stderr=True)
    if not (progress and screen.is_terminal):
        yield lambda label, done, total: None
        return
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn()
    with bars.Progress(*columns, bars.TimeElapsedColumn(), console=screen, transient=True) as bar:
        task = bar.add_task("")
        yield lambda label, done, total: bar.update(
            task, description=label, completed=done, total=total
        )
