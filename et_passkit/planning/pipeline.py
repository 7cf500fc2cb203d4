"""A plan as the layers below `Plan` see it: plain data, with no way to run itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Literal

from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import Scope, Stage, canonical, canonical_names
from et_passkit.contracts.step import Step
from et_passkit.planning.catalog import Catalog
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
class Pipeline:
    """The ordered steps for one target, and how to run them.

    Attributes:
        missed: The passes that the user has been told came too late. It grows as the steps run.
    """

    catalog: Catalog
    steps: tuple[Step, ...]
    settings: Settings
    missed: set[str]

    def select(self, stages: Sequence[Stage], scope: Scope = "program") -> list[Step]:
        """Without the passes that name a seam: they expect the backend's own dialect."""
        steps = (step for step in self.steps if step.stage in stages and not step.spec.seam)
        return [step for step in steps if scope in step.spec.scopes]

    def at_seam(self, seam: str) -> Pipeline:
        """Only the steps that run at one place in the backend."""
        seams = canonical_names(self.catalog.target.seams)
        if canonical(seam) not in seams:
            raise PasskitError(
                f"The toolchain of {self.catalog.name} opens the seam {seam!r}. List it in "
                "Target(seams=...)."
            )
        depth = seams.index(canonical(seam)) + 1
        return replace(self, steps=tuple(step for step in self.steps if step.depth == depth))
