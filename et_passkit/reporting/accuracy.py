"""How close a lowered program is to its float model, and where it lost the rest, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from et_passkit.reporting.records import Location
from et_passkit.reporting.scores import ChangedInput, Score, scores_text
from et_passkit.reporting.tables import format_table

LossStage = Literal["passes", "quantization", "backend"]

RUINED_DB = 10.0
"""Below this, the error is about a third as large as the result, or larger."""
_LAYERS_SHOWN = 5  # So that a report stays on one screen. The JSON and the page have them all.


@dataclass(frozen=True)
class PartAccuracy:
    """One of the values that a ``cat`` joins into an output."""

    name: str
    values: int
    sqnr_db: float
    cosine: float


@dataclass(frozen=True)
class OutputAccuracy:
    """One output against the float model's, over all batches.

    Attributes:
        values: How many numbers were compared.
        agreement: For logits, the share of rows with the same top class. For integers and booleans,
            the share of equal values.
        parts: Those of a joined output. If one is too quiet to show in the whole, and is worse,
            ``sqnr_db`` is that part's.
    """

    name: str
    kind: Literal["floats", "logits", "integers"]
    values: int
    sqnr_db: float
    cosine: float
    agreement: float | None = None
    parts: tuple[PartAccuracy, ...] = ()


@dataclass(frozen=True)
class LayerError:
    """What quantizing one layer does. A layer is one line of the model, in one call of a module.

    Attributes:
        module: The module's path, as in ``named_modules``. The root's is empty.
        harm_db: The SQNR of the model's output when only this layer is quantized.
        own_db: The SQNR of the layer's result when only this layer is quantized.
        accumulated_db: The SQNR of the layer's result when the whole model is quantized.
        range: The least and the greatest float value that the layer computes.
    """

    location: Location | None
    module: str
    operators: tuple[str, ...]
    harm_db: float
    own_db: float
    accumulated_db: float
    range: tuple[float, float]
    position: int = 0
    """Its place in the order of execution."""

    def __str__(self) -> str:
        return _place(self.operators, self.location)


@dataclass(frozen=True)
class BackendFault:
    """The fewest operators found that the backend gets wrong when they are lowered alone."""

    operators: tuple[str, ...]
    location: Location | None
    sqnr_db: float
    reproducer: str | None = None

    def __str__(self) -> str:
        return _place(self.operators, self.location)


@dataclass(frozen=True)
class Accuracy:
    """The lowered program against the float model. Every SQNR is that of the worst output.

    Attributes:
        ran_on: What ran the program.
        is_simulated: False if the vendor's compiler had no part in the figures.
        is_validated: False for the default check, on a few batches that the quantizer has seen.
        stages: The SQNR after our passes, after quantization and after the backend.
        lost_in: The stage that added the most error.
        metrics: Those that the user asked for.
        scores: Those again beside the float model's, and with validation data the usual ones.
        changed: The first samples whose class is not the float model's.
        keeps_classes: Only logits are mostly noise, and their classes agree with the float model's.
        late_sqnr_db: For a model with state, over the last quarter of the run.
        layers: By the harm that each does to the output, worst first.
    """

    sqnr_db: float
    cosine: float
    top1_agreement: float | None
    ran_on: str
    is_simulated: bool
    is_validated: bool
    batches: int
    stages: Mapping[LossStage, float]
    lost_in: LossStage
    outputs: tuple[OutputAccuracy, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)
    layers: tuple[LayerError, ...] = ()
    backend_fault: BackendFault | None = None
    scores: tuple[Score, ...] = ()
    changed: tuple[ChangedInput, ...] = ()
    keeps_classes: bool = False
    late_sqnr_db: float | None = None

    @property
    def is_ruined(self) -> bool:
        return self.sqnr_db < RUINED_DB and not self.keeps_classes

    @property
    def worst_part(self) -> PartAccuracy | None:
        """That of a joined output, if the figure is that part's."""
        parts = (part for output in self.outputs for part in output.parts)
        return next((part for part in parts if part.sqnr_db == self.sqnr_db), None)

    @property
    def method(self) -> str:
        """On what, and with what, the figures were measured."""
        kind = "validation batch" if self.is_validated else "batch"
        data = f"{self.batches} {kind}{'es' * (self.batches != 1)}"
        if not self.is_validated:
            data += " that it was also calibrated on" * ("quantization" in self.stages)
        return f"{data}{', not validated' * (not self.is_validated)}, on {self.ran_on}"

    @property
    def place(self) -> str:
        """Where most was lost, as exactly as it is known."""
        if self.lost_in == "passes":
            return "in the plan's passes"
        if self.lost_in == "backend":
            fault = self.backend_fault
            return "in the backend" + (f", at {fault} ({fault.sqnr_db:.1f} dB)" if fault else "")
        if not self.layers:
            return "in quantization"
        low, high = self.layers[0].range
        return f"in quantization, most at {self.layers[0]}, which spans {low:.3g} to {high:.3g}"

    @property
    def summary(self) -> str:
        figures = [f"{self.sqnr_db:.1f} dB SQNR", f"cosine {self.cosine:.4f}"]
        if self.late_sqnr_db is not None:
            figures.insert(1, f"{self.late_sqnr_db:.1f} dB in the last quarter of the run")
        if self.top1_agreement is not None:
            figures.append(f"top-1 agreement {self.top1_agreement:.1%}")
        figures += [f"{name} {figure:.4g}" for name, figure in self.metrics.items()]
        return f"{', '.join(figures)} ({self.method})"

    def __str__(self) -> str:
        stages = ", ".join(f"{figure:.1f} dB after {name}" for name, figure in self.stages.items())
        lines = [f"accuracy: {self.summary}", f"lost {self.place}: {stages}"]
        if self.backend_fault and self.backend_fault.reproducer:
            lines.append(f"reproducer: {self.backend_fault.reproducer}")
        lines += [f"{p.name}: {p.sqnr_db:.1f} dB" for output in self.outputs for p in output.parts][
            :_LAYERS_SHOWN
        ]
        if self.scores:
            lines.append(scores_text(self.scores))
        if self.layers:
            header = ("harm, dB", "own, dB", "accumulated, dB", "range", "module", "layer")
            lines.append(format_table(header, map(_row, self.layers[:_LAYERS_SHOWN])))
        return "\n".join(lines)


def _row(layer: LayerError) -> tuple[object, ...]:
    figures = (f"{db:.1f}" for db in (layer.harm_db, layer.own_db, layer.accumulated_db))
    return *figures, "{:.3g} to {:.3g}".format(*layer.range), layer.module, layer


def _place(operators: tuple[str, ...], location: Location | None) -> str:
    what = ", ".join(dict.fromkeys(operators))
    if location is None:
        return what
    has_code = location.code and not location.layer
    return f"{location} `{location.code}`" if has_code else f"{location} ({what})"
