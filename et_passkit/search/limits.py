"""Limits on a build's metrics, as users write them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import canonical

_WRITTEN = re.compile(
    r"(?:float\s*(?P<sign>[-+]))?\s*(?P<number>[-+]?[\d.]+(?:e-?\d+)?)\s*(?P<percent>%?)"
)
_HOW = "Give the worst value that will do, such as 0.7 or '70%', or a loss, such as 'float-2%'."


@dataclass(frozen=True)
class Limit:
    """The worst value allowed. With ``is_relative``, it is added to the float model's."""

    amount: float
    is_relative: bool = False

    def bound(self, of_float: float) -> float:
        return self.amount + of_float if self.is_relative else self.amount


def read_limits(given: Any) -> dict[str, Limit]:
    """By the metric's name. A percentage is hundredths, so 'float-2%' is two points of top-1."""
    if not isinstance(given or {}, Mapping):
        raise PasskitError(f"limits is {given!r}. Give them by metric, as in {{'top1': 0.7}}.")
    return {str(name).strip(): _limit(name, text) for name, text in (given or {}).items()}


def _limit(name: str, given: Any) -> Limit:
    if isinstance(given, Real) and not isinstance(given, bool) and math.isfinite(given):
        return Limit(float(given))
    written = _WRITTEN.fullmatch(canonical(str(given)).replace("\N{MINUS SIGN}", "-"))
    try:
        amount = float(written["number"] if written else "")
    except ValueError:
        raise PasskitError(f"The limit on {name} is {given!r}. {_HOW}") from None
    assert written is not None
    amount /= 100 if written["percent"] else 1
    return Limit(-amount if written["sign"] == "-" else amount, bool(written["sign"]))
