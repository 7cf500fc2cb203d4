"""Round a weight once for all the methods that have it, so that a file can store it once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from et_passkit.calibration.weights import Rounded, Weight


@dataclass(frozen=True)
class Settled:
    """The float weights of the earlier methods, each with what it became."""

    _known: dict[Hashable, list[tuple[Tensor, Rounded]]] = field(default_factory=dict)

    def find(self, weight: Weight) -> Rounded | None:
        """Finer steps than this method's own could make its bias overflow."""
        for values, rounded in self._known.get(_kind(weight), ()):
            fits = weight.bias_steps is None or bool((rounded.steps >= weight.steps).all())
            if fits and torch.equal(values, weight.values):
                return rounded
        return None

    def settle(self, weights: Iterable[Weight]) -> None:
        """Give each the codes that it has got before, or note those that it has now."""
        for weight, earlier in [(weight, self.find(weight)) for weight in weights]:
            if earlier:
                weight.set_rounded(earlier)
            else:
                rounded = Rounded.of(weight.rounded, weight.steps)
                self._known.setdefault(_kind(weight), []).append((weight.values, rounded))


def _kind(weight: Weight) -> Hashable:
    first = weight.values.flatten()[:4].tolist()
    return weight.values.shape, weight.steps.shape, weight.code_range, *first
