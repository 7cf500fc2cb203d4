"""The host's metrics, and how those that a user names or gives are applied."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.engine.internals import pytree
from et_passkit.planning.parts import Parts
from et_passkit.reporting.accuracy import OutputAccuracy
from et_passkit.toolchain.parts import Metric
from et_passkit.verification import outputs

Measure = Callable[[Sequence[Any], Sequence[Any]], float]


class Sqnr(Metric):
    def measure(self, expected: Sequence[Any], actual: Sequence[Any]) -> float:
        return outputs.lowest_db(_compared(expected, actual))


class Cosine(Metric):
    def measure(self, expected: Sequence[Any], actual: Sequence[Any]) -> float:
        return outputs.worst_cosine(_compared(expected, actual))


class Agreement(Metric):
    def measure(self, expected: Sequence[Any], actual: Sequence[Any]) -> float:
        if (share := outputs.top1_agreement(_compared(expected, actual))) is None:
            raise PasskitError("no output has a row of logits for each sample")
        return share


def metrics_of(given: Any, parts: Parts) -> dict[str, Measure]:
    """``given`` has names of parts, or functions of one batch; alone, in a list, or by name."""
    if isinstance(given, str) or callable(given):
        given = [given]
    if isinstance(given, list | tuple):
        given = {getattr(one, "__name__", str(one)).strip("<> "): one for one in given}
    if not isinstance(given or {}, Mapping) or not all(
        isinstance(one, str) or callable(one) for one in (given or {}).values()
    ):
        raise PasskitError(
            f"metrics is {given!r}. Give the names of metrics, or functions by name, as in "
            "{'mse': lambda expected, actual: (expected - actual).square().mean()}."
        )
    return {
        str(name): partial(_mean, one) if callable(one) else parts.build("metric", one).measure
        for name, one in (given or {}).items()
    }


def apply_metrics(
    metrics: Mapping[str, Measure], expected: outputs.Outputs, actual: outputs.Outputs, tree: Any
) -> dict[str, float]:
    def nested(batches: outputs.Outputs) -> list[Any]:
        copies = pytree.tree_map_only(torch.Tensor, torch.clone, batches)
        return [pytree.tree_unflatten(flat, tree) for flat in copies]

    found = {}
    for name, measure in metrics.items():
        try:
            found[name] = float(measure(nested(expected), nested(actual)))
        except Exception as error:
            raise PasskitError(
                f"The metric {name} failed ({one_line(error)}). It is given the float and the "
                "lowered model's outputs, and must give one number."
            ) from error
    return found


def _mean(function: Any, expected: Sequence[Any], actual: Sequence[Any]) -> float:
    return statistics.fmean(map(float, map(function, expected, actual)))


def _compared(expected: Sequence[Any], actual: Sequence[Any]) -> list[OutputAccuracy]:
    first, second = (list(map(pytree.tree_leaves, side)) for side in (expected, actual))
    return outputs.compare(first, second, pytree.tree_structure(expected[0]))
