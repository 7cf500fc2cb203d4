"""The errors and the warning that et-passkit raises."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any


class PasskitError(Exception):
    """The base of our errors. The message names the cause and the way out."""


class PassError(PasskitError):
    """A pass crashed. The original exception is the ``__cause__``."""

    def __init__(self, message: str, pass_name: str = "", distribution: str = "") -> None:
        super().__init__(message)
        self.pass_name = pass_name
        self.distribution = distribution
        self.reproducer: Path | None = None


class VerificationError(PassError):
    """A pass broke the program or changed its meaning."""

    node: str | None = None
    """The first node that differs, where one can be named."""


class AccuracyError(PasskitError):
    """The lowered program does not run, or is further from the float model than was allowed.

    Attributes:
        sqnr_db: What it reached.
        result: The `Lowered` that was refused. `tune` has none.
        report: Its report, with the whole analysis.
    """

    def __init__(self, message: str, sqnr_db: float | None = None, result: Any = None) -> None:
        super().__init__(message)
        self.sqnr_db, self.result, self.report = sqnr_db, result, result and result.report


class UnfitModel(PasskitError):
    """A pass has found that the model cannot ship as asked, which is no fault of the pass."""


class PasskitWarning(UserWarning):
    """The work went on, but not in the way that the caller would expect."""


def warn(message: str) -> None:
    """Give a `PasskitWarning`, at the line that called into this package."""
    frame, level = inspect.currentframe(), 1
    while frame and str(frame.f_globals.get("__name__")).startswith("et_passkit."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PasskitWarning, stacklevel=level)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, with a space before it, or nothing."""
    nearest = difflib.get_close_matches(word, sorted(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def unknown(owner: str, kind: str, name: object, known: Collection[str]) -> PasskitError:
    """The error for a name that is not among the known ones."""
    way_out = f"Give one of {', '.join(known)}." if known else "It has none."
    nearest = did_you_mean(str(name).strip().casefold(), known)
    return PasskitError(f"{owner} has no {kind} {name!r}.{nearest} {way_out}")


def one_line(error: BaseException) -> str:
    """The type and first line of an exception; torch's messages run to pages."""
    # A KeyError quotes its message, line ends and all.
    text = error.args[0] if isinstance(error, KeyError) and "\\n" in str(error) else error
    first_line = next(iter(str(text).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def describe(error: BaseException) -> str:
    """Our own errors whole, since they were written for the user; any other by its root cause.

    ExecuTorch and torch raise their own errors from a pass's, and say little more than "it failed".
    """
    chain = [error]
    while not isinstance(chain[-1], PasskitError) and chain[-1].__cause__ not in (None, *chain):
        chain.append(chain[-1].__cause__)  # type: ignore[arg-type]
    root = chain[-1]
    if isinstance(root, PasskitError):
        return str(root)
    return one_line(root) + ("" if root is error else f" (raised as {one_line(error)})")
