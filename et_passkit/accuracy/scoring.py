"""Apply metrics to the float model and to the lowered program, and hold them to their limits."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from scipy import stats

from et_passkit.accuracy.metrics import Share, Top1, logits_in
from et_passkit.contracts.errors import PasskitError, describe
from et_passkit.contracts.spec import canonical
from et_passkit.data.labels import Labels
from et_passkit.engine.internals import pytree
from et_passkit.reporting.scores import Score
from et_passkit.search.limits import Limit
from et_passkit.toolchain.parts import Metric

Batches = Sequence[Any]
"""For each batch, the outputs as the model nests them."""

_FEWEST_GROUPS, _MOST_GROUPS = 4, 8  # Of batches, whose figures show how far a metric varies.
_FARTHEST_DB, _BISECTIONS = 40.0, 8


@dataclass(frozen=True)
class Scorer:
    """``usual`` metrics are reported where they suit the model and the data."""

    asked: Mapping[str, Metric] = field(default_factory=dict)
    limits: Mapping[str, Limit] = field(default_factory=dict)
    usual: Mapping[str, Metric] = field(default_factory=dict)
    labels: Labels | None = None

    def require_labels(self) -> None:
        """Before the work of a lowering."""
        for name, metric in self.asked.items():
            if metric.needs_labels and self.labels is None:
                raise _no_labels(name)

    def scores(self, expected: Batches, actual: Batches) -> tuple[Score, ...]:
        found = {canonical(n): self._score(n, m, expected, actual) for n, m in self.asked.items()}
        for name, metric in self.usual.items():
            with contextlib.suppress(PasskitError):
                if name not in found and getattr(metric, "ranks", 1) < _classes(expected):
                    found[name] = self._score(name, metric, expected, actual)
        return tuple(found.values())

    def room_db(self, expected: Batches, actual: Batches) -> float:
        """By how much the program's error could grow, or must shrink, for the limits to hold."""
        limited = {name: metric for name, metric in self.asked.items() if self._limit_of(name)}
        low, high = -_FARTHEST_DB, _FARTHEST_DB
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            scaled = _with_error_times(10 ** (middle / 20), expected, actual)
            scores = (self._plain_score(*pair, expected, scaled) for pair in limited.items())
            low, high = (low, middle) if any(s.shortfall for s in scores) else (middle, high)
        return low

    def _score(self, name: str, metric: Metric, expected: Batches, actual: Batches) -> Score:
        score, reference = self._plain_score(name, metric, expected, actual), expected
        if metric.needs_labels and self.labels:
            reference = self.labels.batches
        if isinstance(metric, Share) and len(hits := metric.hits(reference, actual)):
            low, high = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
            return replace(score, samples=len(hits), interval=(float(low), float(high)))
        with contextlib.suppress(Exception):  # A metric may need all batches.
            return replace(score, interval=_interval(metric, score.lowered, reference, actual))
        return score

    def _plain_score(self, name: str, metric: Metric, expected: Batches, actual: Batches) -> Score:
        reference = self._labels_for(name, metric, expected) if metric.needs_labels else expected
        try:
            lowered = _measured(metric, reference, actual)
        except Exception as error:
            given = "labels and the" if metric.needs_labels else "float and the lowered"
            raise PasskitError(
                f"The metric {name} failed ({describe(error)}). It is given the {given} model's "
                "outputs, and must give one number."
            ) from error
        of_float = math.nan
        with contextlib.suppress(Exception):  # As when it divides by an error of zero.
            of_float = _measured(metric, reference, expected)
        shown = of_float if math.isfinite(of_float) else None
        score = Score(name, lowered, shown, len(actual), is_share=isinstance(metric, Share))
        return (
            _held_to(limit, score, metric, of_float) if (limit := self._limit_of(name)) else score
        )

    def _limit_of(self, name: str) -> Limit | None:
        return {canonical(key): limit for key, limit in self.limits.items()}.get(canonical(name))

    def _labels_for(self, name: str, metric: Metric, expected: Batches) -> Sequence[Any]:
        if self.labels is None:
            raise _no_labels(name)
        if isinstance(metric, Top1) and self.labels.folders not in (None, _classes(expected)):
            raise PasskitError(
                f"The data has {self.labels.folders} class folders, and the model "
                f"{_classes(expected)} classes. Name each folder by its class's number, or list "
                "all classes in order in a file, and give that in the reader option classes."
            )
        return self.labels.batches


def _no_labels(metric: str) -> PasskitError:
    return PasskitError(
        f"The metric {metric} needs labels. Give every validation batch as (inputs, labels), or a "
        "folder with one folder for each class."
    )


def _held_to(limit: Limit, score: Score, metric: Metric, of_float: float) -> Score:
    name, bound, sense = score.name, limit.bound(of_float), metric.higher_is_better
    if score.is_share and not 0 <= (-limit.amount if limit.is_relative else limit.amount) <= 1:
        raise PasskitError(
            f"{name} is a share from 0 to 1, and its limit is {limit.amount:g}. Write 0.7 or "
            "'70%', or for a loss of two points 'float-2%'."
        )
    if sense is None and limit.is_relative:
        sense = math.copysign(1, limit.amount) < 0
    elif sense is None and not (metric.needs_labels or math.isnan(of_float) or bound == of_float):
        sense = of_float > bound  # Against itself, the float model has the best figure there is.
    if sense is None or not math.isfinite(bound):
        raise PasskitError(
            f"The limit on {name} cannot be judged, with {of_float:g} for the float model. Give "
            "another limit, or a metric that sets higher_is_better."
        )
    miss = (bound - score.lowered) * (1 if sense else -1)
    is_met = miss <= 0 or math.isclose(bound, score.lowered)
    return replace(
        score, limit=bound, shortfall=0.0 if is_met else 1.0 if math.isnan(miss) else miss
    )


def _measured(metric: Metric, reference: Batches, actual: Batches) -> float:
    copies = pytree.tree_map_only(torch.Tensor, torch.clone, [list(reference), list(actual)])
    return float(metric.measure(*copies))


def _interval(
    metric: Metric, figure: float, reference: Batches, actual: Batches
) -> tuple[float, float] | None:
    if (count := min(len(actual), _MOST_GROUPS)) < _FEWEST_GROUPS:
        return None
    figures = [_measured(metric, reference[k::count], actual[k::count]) for k in range(count)]
    if not all(map(math.isfinite, figures)):
        return None
    reach = float(stats.t.ppf(0.975, count - 1) * stats.sem(figures))
    return figure - reach, figure + reach


def _classes(expected: Batches) -> int:
    return logits_in(expected[:1])[0][0].shape[1]


def _with_error_times(factor: float, expected: Batches, actual: Batches) -> Batches:
    def scaled(old: Any, new: Any) -> Any:
        are_floats = isinstance(old, torch.Tensor) and old.is_floating_point()
        return old + factor * (new - old) if are_floats and old.shape == new.shape else new

    return pytree.tree_map(scaled, list(expected), list(actual))
