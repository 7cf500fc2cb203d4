"""Set a pass's options, once they are known to be of the right type."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from et_passkit.contracts.errors import PasskitError, did_you_mean, unknown
from et_passkit.contracts.step import Step

_BY_DEFAULT = {bool: bool, int: int, float: float | int, str: str, list: list | tuple}
_BY_DEFAULT[tuple] = _BY_DEFAULT[list]


def with_options(step: Step, options: Any) -> Step:
    spec = step.spec
    if not isinstance(options, Mapping):
        raise PasskitError(f"The options of {spec.name} are {options!r}. Give a dictionary.")
    for name, setting in options.items():
        if name not in spec.options:
            raise unknown(spec.name, "option", name, spec.options)
        kind = spec.takes.get(name) or _BY_DEFAULT.get(type(spec.options[name]), object)
        try:
            kind(setting) if inspect.isroutine(kind) else _require(kind, setting)
        except PasskitError as error:
            raise PasskitError(
                f"The option {name} of {spec.name} is {setting!r}. {error}"
            ) from None
    return replace(step, spec=replace(spec, options={**spec.options, **options}))


def _require(kind: Any, setting: Any) -> None:
    """To Python, True is also a number."""
    is_truth_for_number = isinstance(setting, bool) and isinstance(1, kind) and kind is not object
    if is_truth_for_number or not isinstance(setting, kind):
        spellings = ["True", "False"] * (kind is bool) + ["None"] * isinstance(None, kind)
        nearest = did_you_mean(str(setting).strip().title(), spellings).replace("'", "")
        raise PasskitError(f"Give it as {getattr(kind, '__name__', kind)}.{nearest}")
