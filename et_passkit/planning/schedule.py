"""A plan as the layers below `Plan` see it: plain data, with no way to run itself."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, Literal

from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.parts import Preset
from et_passkit.contracts.spec import Scope, Stage, canonical, canonical_names
from et_passkit.contracts.step import Step
from et_passkit.planning.catalog import Catalog
from et_passkit.planning.ordering import order, require_spelled
from et_passkit.planning.selection import Selection, select
from et_passkit.reporting.observer import Observer


@dataclass(frozen=True)
class Settings:
    """How a plan runs its passes.

    Attributes:
        ignores_quantization: Run every pre-quant pass on a graph that has q/dq, too. A test that
            skipped its pass would prove nothing.
    """

    verify: bool = True
    on_failure: Literal["raise", "rollback"] = "raise"
    reproducers: str | PathLike[str] | None = None
    observers: tuple[Observer, ...] = ()
    ignores_quantization: bool = False
    audit: bool = False


@dataclass(frozen=True)
class Schedule:
    """The ordered steps for one target, and how to run them.

    Attributes:
        selection: What chose the steps. Without one, they are fixed.
        missed: The passes that the user has been told came too late. It grows as the steps run.
    """

    catalog: Catalog
    settings: Settings
    steps: tuple[Step, ...] = ()
    selection: Selection | None = None
    missed: set[str] = field(default_factory=set)

    def choosing(self, selection: Selection) -> Schedule:
        catalog = self.catalog.borrowing({*selection.enable, *(selection.only or ())})
        require_spelled(steps := select(catalog, selection), catalog)
        return replace(self, catalog=catalog, steps=tuple(order(steps)), selection=selection)

    def adding(self, presets: Iterable[Preset]) -> Schedule:
        """With what the presets need."""
        if self.selection is None:
            return self
        return self.choosing(functools.reduce(Selection.adding, presets, self.selection))

    def with_settings(self, **changes: Any) -> Schedule:
        return replace(self, settings=replace(self.settings, **changes))

    def observed_by(self, observer: Observer) -> Schedule:
        return self.with_settings(observers=(observer, *self.settings.observers))

    def select(self, stages: Sequence[Stage], scope: Scope = "program") -> list[Step]:
        """Without the passes that need the backend's own dialect, or data."""
        plain = (step for step in self.steps if not (step.spec.seam or step.spec.calibrated))
        return [step for step in plain if step.stage in stages and scope in step.spec.scopes]

    def at_seam(self, seam: str) -> Schedule:
        """Only the steps that run at one place in the backend."""
        seams = canonical_names(self.catalog.target.seams)
        if canonical(seam) not in seams:
            raise PasskitError(
                f"The toolchain of {self.catalog.name} opens the seam {seam!r}. List it in "
                "Target(seams=...)."
            )
        depth = seams.index(canonical(seam)) + 1
        return replace(self, steps=tuple(step for step in self.steps if step.depth == depth))
