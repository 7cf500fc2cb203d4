"""What each layer was quantized to and why, and what a search tried, as plain data."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from et_passkit.reporting.records import Location
from et_passkit.reporting.tables import amount, format_table

_CHOICES_SHOWN = 8  # So that a report stays on one screen. The JSON and the page have them all.


@dataclass(frozen=True)
class Choice:
    """How one layer is quantized.

    Attributes:
        module: The module's path, as in ``named_modules``.
        weight_levels: The largest code of its weights, where the search has made that smaller.
    """

    location: Location | None
    module: str
    operators: tuple[str, ...]
    preset: str
    reason: str
    weight_levels: int | None = None

    @property
    def setting(self) -> str:
        return self.preset + (f", weights ±{self.weight_levels}" if self.weight_levels else "")


@dataclass(frozen=True)
class Candidate:
    """One point of accuracy against cost. Unless it ``is_lowered``, both are predictions."""

    label: str
    cost: float
    sqnr_db: float
    is_lowered: bool = False
    is_chosen: bool = False


@dataclass(frozen=True)
class Quantization:
    """The preset of a lowering, or ``auto``, and each choice that was made for a layer.

    Attributes:
        unit: That of the candidates' costs.
    """

    quantizer: str
    choices: tuple[Choice, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    unit: str = ""
    min_sqnr_db: float | None = None

    @property
    def summary(self) -> str:
        counts = Counter(choice.setting for choice in self.choices).most_common()
        layers = "; ".join(f"{count} in {setting}" for setting, count in counts)
        return self.quantizer + (f" (layers: {layers})" if layers else "")

    def __str__(self) -> str:
        lines = [f"quantizer: {self.summary}"]
        lines += (
            f"{'chosen' if c.is_chosen else 'tried'}: {c.label}, {amount(c.cost)} {self.unit}, "
            f"{c.sqnr_db:.1f} dB"
            for c in self.candidates
            if c.is_lowered
        )
        if self.choices:
            shown = self.choices[:_CHOICES_SHOWN]
            rows = ((c.module, c.location or "", c.setting, c.reason) for c in shown)
            lines.append(format_table(("module", "line", "choice", "reason"), rows))
        if len(self.choices) > _CHOICES_SHOWN:
            lines.append(f"and {len(self.choices) - _CHOICES_SHOWN} more, in the page and the JSON")
        return "\n".join(lines)
