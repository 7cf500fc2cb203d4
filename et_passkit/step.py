"""One pass in its place in a plan."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from et_passkit.spec import PassSpec, Stage, resolve


@dataclass(frozen=True)
class Step:
    """A spec, with its stage, the distribution that ships it, and why it stands where it does."""

    spec: PassSpec
    stage: Stage
    distribution: str
    version: str
    placement: str = ""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def owner(self) -> str:
        return f"{self.distribution} {self.version}".strip()

    def build(self) -> Any:
        """A fresh pass object, so that no state leaks from one program to the next."""
        factory = resolve(self.spec.factory)
        return factory(**self.spec.options) if _is_factory(factory, self.spec.options) else factory


def _is_factory(found: Any, options: Mapping[str, Any]) -> bool:
    """An address may also name a ready pass: an instance, or a function of the graph module."""
    try:
        inspect.signature(found).bind(**options)
    except TypeError:
        return isinstance(found, type) or bool(options)
    return True
