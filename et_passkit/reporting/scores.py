"""How a lowered program does at its task, beside the float model, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from et_passkit.reporting.tables import format_table

SCORE_COLUMNS = ("metric", "float", "lowered", "95% interval", "samples", "limit")


@dataclass(frozen=True)
class Score:
    """One metric.

    Attributes:
        of_float: The float model's own figure, if it has a finite one.
        interval: Where the lowered program's figure on more such data lies, with 95% confidence.
        samples: The rows that a share is of, and for other metrics the batches.
        limit: The worst figure that the user allows.
        shortfall: By how much the limit is missed.
    """

    name: str
    lowered: float
    of_float: float | None
    samples: int
    interval: tuple[float, float] | None = None
    is_share: bool = False
    limit: float | None = None
    shortfall: float = 0.0

    def written(self, figure: float | None) -> str:
        return "" if figure is None else f"{figure:.1%}" if self.is_share else f"{figure:.4g}"

    @property
    def cells(self) -> tuple[str, ...]:
        """As in `SCORE_COLUMNS`."""
        return (
            *(self.name, self.written(self.of_float), self.written(self.lowered)),
            *(" to ".join(map(self.written, self.interval or ())), f"{self.samples:,}"),
            self.written(self.limit) + ", missed" * bool(self.shortfall),
        )

    def __str__(self) -> str:
        beside = f", where float has {self.written(self.of_float)}" * (self.of_float is not None)
        limit = f" and the limit is {self.written(self.limit)}" * (self.limit is not None)
        figure = self.written(self.lowered)
        return f"{self.name} is {figure} on {self.samples:,} samples{beside}{limit}"


@dataclass(frozen=True)
class ChangedInput:
    """A sample to which the lowered program gives another class than the float model.

    Attributes:
        batch: Counted from 0, like ``row``.
        picture: A small PNG in base64, if the input is an image.
    """

    batch: int
    row: int
    float_class: int
    lowered_class: int
    label: int | None = None
    picture: str = ""


def scores_text(scores: Sequence[Score]) -> str:
    return format_table(SCORE_COLUMNS, (score.cells for score in scores))
