"""What the user sees: our own lines and a spinner, and the toolchains' chatter only on request."""

from __future__ import annotations

import ctypes
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from et_passkit.contracts.errors import PasskitWarning
from et_passkit.reporting.progress import narrate

_MANY_STEPS = 50
Say = Callable[..., None]
"""``say(activity)``, or ``say(activity, done, total)`` where the end is in sight."""


@contextmanager
def working(verbose: bool, narrates: bool = False) -> Iterator[Say]:
    """Show progress on a terminal, and our warnings once the work has ended.

    A pipe gets lines for work of many steps, and with ``narrates`` for all that has a known end.
    """
    with ExitStack() as stack:
        caught: list[warnings.WarningMessage] = []
        stack.callback(lambda: _print_warnings(caught, verbose))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", PasskitWarning)
        screen = stack.enter_context(os.fdopen(os.dup(2), "w"))
        stack.enter_context(_logging_shown() if verbose else silenced())
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn()
        bar = Progress(
            *columns,
            TimeElapsedColumn(),
            console=Console(file=screen),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=verbose or not screen.isatty(),
        )
        if not bar.disable:
            stack.enter_context(bar)
        task = bar.add_task("Loading ExecuTorch", total=None)

        def say(activity: str, done: int = 0, total: int | None = None) -> None:
            bar.tasks[0].total = total  # update() cannot go back to an unknown total.
            bar.update(task, description=activity, completed=done)
            if bar.disable and total and (narrates or total >= _MANY_STEPS):
                narrate(screen, activity, done, total)

        yield say


def _print_warnings(caught: list[warnings.WarningMessage], verbose: bool) -> None:
    shown = (str(w.message) for w in caught if verbose or issubclass(w.category, PasskitWarning))
    for message in dict.fromkeys(shown):
        print(f"Warning: {message}", file=sys.stderr)


@contextmanager
def _logging_shown() -> Iterator[None]:
    """Plugins log their compilers' summaries below ``et_passkit``."""
    logger, handler = logging.getLogger("et_passkit"), logging.StreamHandler(sys.stdout)
    level, logger.propagate = logger.level, False
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True


@contextmanager
def silenced() -> Iterator[None]:
    """Compilers in native code write to the file descriptors, past ``sys.stdout``."""
    _flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with Path(os.devnull).open("w") as nowhere:
            for descriptor in saved:
                os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        _flush()
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
