"""Hold a lowered program to its float model: measure, explain, and warn or refuse."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

from torch.export import ExportedProgram

from et_passkit.accuracy.analysis import Analysis, Suspect, Unmeasurable
from et_passkit.accuracy.bisection import bisect
from et_passkit.accuracy.metrics import checked_metrics
from et_passkit.api.compiling import Compiler, Lowering
from et_passkit.api.plan import pipeline_of
from et_passkit.contracts.errors import AccuracyError, PasskitError, PasskitWarning, describe
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.quantization.calibration import Call, checked_calls, copied
from et_passkit.reporting.accuracy import Accuracy, BackendFault
from et_passkit.reporting.progress import Progress
from et_passkit.running.reproducer import Reproducer
from et_passkit.verification.evaluator import CannotRun

_ADVICE = {
    "passes": "Turn verification on, or find the pass in the report and disable it.",
    "quantization": "Calibrate on inputs like the real ones, narrow that range in the model, or "
    "keep the layer in 16 bits or in float with overrides=. quantizer='auto' finds such layers.",
    "backend": "Write that part of the model in another way, and report it to the vendor: "
    "audit=True may name the pass at fault.",
}
_AFTER_A_SEARCH = (
    "That is the best that 'auto' reached. Ask for less, calibrate on more real inputs, or leave "
    "that layer in float with overrides=."
)
_USERS_FRAME = 5  # Above this module's call are _method, lowered, and lower or measure.


@dataclass(frozen=True)
class Measurement:
    """Either an accuracy and the analysis that can explain it, or why there is none."""

    accuracy: Accuracy | None = None
    analysis: Analysis | None = None
    unmeasured: str = ""


class Validation:
    """What the user asked to be measured. Wrong requests are refused before any lowering.

    Without ``explains``, only the figures are measured, and the caller judges them.
    """

    def __init__(
        self,
        program: ExportedProgram,
        example: Call,
        batches: Iterable[Any] | Literal[False] | None,
        min_sqnr_db: float | None,
        metrics: Any,
        explains: bool,
    ) -> None:
        is_number = isinstance(min_sqnr_db, Real) and math.isfinite(min_sqnr_db)
        if min_sqnr_db is not None and not is_number:
            raise PasskitError(
                f"min_sqnr_db is {min_sqnr_db!r}. Give a number of decibels, such as 20."
            )
        if batches is False and (min_sqnr_db is not None or metrics):
            raise PasskitError(
                "validation=False measures nothing. Leave it out to use min_sqnr_db or metrics."
            )
        self._is_off, self._minimum, self._explains = batches is False, min_sqnr_db, explains
        self._metrics = checked_metrics(metrics)
        self._calls: list[Call] = []
        if batches is not None and batches is not False:
            self._calls += map(copied, checked_calls(program, example, batches, "validation"))
        self.is_asked = bool(self._calls or self._metrics) or min_sqnr_db is not None

    def batches(self, typical: Call) -> list[list[Any]]:
        return [pytree.tree_leaves(call) for call in self._calls or [typical]]

    def measure(self, lowering: Lowering, progress: Progress) -> Measurement:
        if self._is_off:
            return Measurement(unmeasured="validation is off")
        batches = self.batches(lowering.typical)
        analysis = Analysis(
            lowering.snapshots, batches, bool(self._calls), self.is_asked, progress, self._metrics
        )
        try:
            return Measurement(analysis.measure(), analysis)
        except Unmeasurable as error:
            return Measurement(unmeasured=str(error))
        except Exception as error:
            if self.is_asked:
                raise
            return Measurement(unmeasured=describe(error))  # Unasked, it must not cost a lowering.

    def explain(self, compiler: Compiler, measured: Measurement, progress: Progress) -> None:
        """Fill in the report."""
        report, accuracy, analysis = compiler.plan.report, measured.accuracy, measured.analysis
        report.unmeasured = measured.unmeasured
        if accuracy is None or analysis is None:
            return
        is_poor = accuracy.is_ruined or self._is_missed(accuracy)
        if self._explains and (self._calls or is_poor):
            with contextlib.suppress(CannotRun):  # Rounding one layer alone may break an index.
                accuracy = analysis.with_layers(accuracy)
        folder = pipeline_of(compiler.plan).settings.reproducers
        if self._explains and analysis.suspect and (self.is_asked or folder is not None):
            accuracy = replace(accuracy, backend_fault=_fault(compiler, analysis.suspect, progress))
        report.accuracy = accuracy
        if analysis.crash:
            message = f"{analysis.crash}. Accuracy was measured before the backend instead."
            warnings.warn(message, PasskitWarning, stacklevel=_USERS_FRAME)

    def judge(self, compiler: Compiler) -> None:
        """Raise or warn if the report's accuracy calls for it."""
        accuracy, unmeasured = compiler.plan.report.accuracy, compiler.plan.report.unmeasured
        if accuracy is None:
            if self.is_asked:
                raise PasskitError(
                    f"Accuracy cannot be measured: {unmeasured}. Mend that, or lower without "
                    "validation, min_sqnr_db and metrics."
                )
        elif not self._explains:
            return
        elif self._is_missed(accuracy):
            problem = f"below the {self._minimum:g} dB that was asked for"
            chosen = compiler.plan.report.quantization
            was_searched = bool(chosen and chosen.candidates)
            raise AccuracyError(_explained(accuracy, problem, was_searched), accuracy.sqnr_db)
        elif accuracy.is_ruined and self._minimum is None:
            message = _explained(accuracy, "which is mostly noise")
            warnings.warn(message, PasskitWarning, stacklevel=_USERS_FRAME)

    def _is_missed(self, accuracy: Accuracy) -> bool:
        return self._minimum is not None and accuracy.sqnr_db < self._minimum


def _explained(accuracy: Accuracy, problem: str, was_searched: bool = False) -> str:
    sentences = [
        f"The lowered model has an SQNR of {accuracy.sqnr_db:.1f} dB, {problem} "
        f"({accuracy.method}).",
        f"The accuracy is lost {accuracy.place}.",
        _AFTER_A_SEARCH if was_searched else _ADVICE[accuracy.lost_in],
    ]
    fault = accuracy.backend_fault
    if fault and fault.reproducer:
        sentences.append(f"A reproducer is in {fault.reproducer}.")
    elif fault:
        sentences.append("Name a folder in reproducers= to keep that part.")
    if not accuracy.is_validated:
        sentences.append("Give validation= to measure and search on real inputs.")
    return " ".join(sentences)


def _fault(compiler: Compiler, suspect: Suspect, progress: Progress) -> BackendFault | None:
    is_early = suspect.is_before_quantization
    backend = compiler.through_quantizer if is_early else compiler.through_backend
    found = bisect(suspect.program, suspect.inputs, suspect.gap_db, backend, progress)
    pipeline = pipeline_of(compiler.plan)
    if found is None or pipeline.settings.reproducers is None:
        return found.fault if found else None
    try:
        reproducer = Reproducer.of(
            pipeline,
            f"{compiler.plan.context.target}.backend",
            "pre_quant" if is_early else "post_quant",
            Program(found.program),
            found.program.example_inputs[0],
            f"The backend computes {found.fault} at {found.fault.sqnr_db:.1f} dB.",
            found.limit_db,
        )
        folder = reproducer.write_inside(pipeline.settings.reproducers)
    except Exception as trouble:  # The finding matters more than our failure.
        message = f"No reproducer could be written ({describe(trouble)})."
        warnings.warn(message, PasskitWarning, stacklevel=_USERS_FRAME + 1)
        return found.fault
    return replace(found.fault, reproducer=str(folder))
