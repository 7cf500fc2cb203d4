"""What one run of one pass did, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal

from et_passkit.contracts.spec import Scope, Stage
from et_passkit.reporting.tables import amount

Status = Literal["unchanged", "verified", "unchecked", "failed", "rolled back"]


@dataclass(frozen=True)
class Verdict:
    """``detail`` says what was compared, why nothing was, or what went wrong."""

    status: Status
    detail: str = ""


@dataclass(frozen=True)
class Location:
    """A line of the user's model. ``layer`` is set if the line is torch's, as in a Sequential."""

    file: str
    line: int
    code: str = ""
    layer: str = ""

    def __str__(self) -> str:
        return f"layer {self.layer}" if self.layer else f"{PurePath(self.file).name}:{self.line}"


@dataclass(frozen=True)
class Remark:
    """Why a near match was refused."""

    node: str
    operator: str
    text: str
    location: Location | None = None

    def __str__(self) -> str:
        return f"{self.operator} at {self.location or self.node} {self.text}"


@dataclass(frozen=True)
class NodeView:
    """A node as a diff shows it. ``details`` holds its other arguments and its annotations."""

    name: str
    operator: str
    inputs: tuple[str, ...]
    type: str
    details: str = ""

    def __str__(self) -> str:
        arguments = ", ".join(filter(None, (*self.inputs, self.details)))
        return f"{self.name}: {self.type} = {self.operator}({arguments})"


@dataclass(frozen=True)
class Hunk:
    """Neighbouring nodes that a pass replaced, and what stands there now."""

    before: tuple[NodeView, ...]
    after: tuple[NodeView, ...]
    location: Location | None = None

    def __str__(self) -> str:
        lines = [f"- {node}" for node in self.before] + [f"+ {node}" for node in self.after]
        return "\n".join([f"@@ {self.location or ''}".rstrip(), *lines])


@dataclass(frozen=True)
class PassRecord:
    """One run of one pass.

    Attributes:
        added: How many more calls of each operator there are; ``removed`` counts the fewer.
        approximates: The relative error that the pass declares, if it changed the program.
        assumes_finite: Likewise, whether it is right only where all values are finite.
        is_audited: The pass is the backend's own, and was watched by ``audit=True``.
    """

    name: str
    owner: str
    stage: Stage
    scope: Scope
    verdict: Verdict
    seconds: float = 0.0
    verify_seconds: float = 0.0
    rewrites: int = 0
    added: Mapping[str, int] = field(default_factory=dict)
    removed: Mapping[str, int] = field(default_factory=dict)
    hunks: tuple[Hunk, ...] = ()
    remarks: tuple[Remark, ...] = ()
    approximates: float | None = None
    assumes_finite: bool = False
    is_audited: bool = False

    @property
    def changed(self) -> bool:
        """Whether the program that went on differs from the one that came in."""
        return self.verdict.status in ("verified", "unchecked")

    @property
    def is_idle(self) -> bool:
        """Whether the pass found nothing, not even a near match."""
        return self.verdict.status == "unchanged" and not self.remarks

    @property
    def caveat(self) -> str:
        """What the pass declares about how its result may differ, or nothing."""
        error = [] if self.approximates is None else [f"approximates to {self.approximates:g}"]
        return ", ".join(error + ["assumes finite values"] * self.assumes_finite)

    @property
    def diff(self) -> str:
        return "\n".join(map(str, self.hunks))


@dataclass(frozen=True)
class Cost:
    """What a lowered model costs. The estimate is the vendor's, and leaves out CPU operators.

    With ``is_timed`` it is instead the time that the whole program took.
    ``sqnr_db`` is the worst output's against the float model. It depends on the inputs that were
    tried, so two costs are equal without it. So too ``shortfall``, by which limits are missed.
    """

    delegates: int
    cpu_operators: int
    estimate: float | None = None
    unit: str = ""
    sram_kib: float | None = None
    sqnr_db: float | None = field(default=None, compare=False)
    shortfall: float = field(default=0.0, compare=False)
    is_timed: bool = False

    def __str__(self) -> str:
        parts = [f"delegates {self.delegates}", f"CPU operators {self.cpu_operators}"]
        if self.estimate is not None:
            parts.append(f"{amount(self.estimate)} {self.unit}")
        if self.sram_kib is not None:
            parts.append(f"{self.sram_kib:,.0f} KiB SRAM")
        if self.sqnr_db is not None:
            parts.append(f"{self.sqnr_db:.1f} dB")
        return ", ".join(parts)
