"""``core.share_weight_scales``"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.calibration.rounding import Rounder
from et_passkit.calibration.statistics import Statistic
from et_passkit.calibration.weights import Rounded, Weight
from et_passkit.contracts.spec import INT8
from et_passkit.engine import Draft, Program, only_user, operand
from et_passkit.quantization.layers import is_quantize
from et_passkit.reporting.records import Cost
from et_passkit.search.loop import Goal, Search

_MOST_RISE = 0.1  # Of the noise in one layer's rounded result.
_MOST_LOSS_DB = 0.5  # Of the model's outputs. Errors in weights add up where pixels are pooled.
_FEWEST_WEIGHTS = 4096  # Fewer are read while the layer before still computes.
_LEAST_COARSER = 1.1  # On average over the channels. This saves about 2% of the bits.
_MOST_BATCHES = 8


class _Noises(Statistic):
    """In a layer's rounded result, with its own scales and with one, while it waits for weights."""

    def __init__(self, weight: Weight, max_rows: int) -> None:
        self._weight, self._most = weight, max_rows * len(weight.values)
        self.sums: list[float] = []

    def add(self, node: Node, operands: Mapping[Node, Any], result: Any) -> None:
        if result.numel() <= self._most:
            weight = self._weight
            both = Rounder(None).round(weight, weight.steps), _with_one_scale(weight)
            noises = (_noise(node, operands, rounded.values - weight.values) for rounded in both)
            sums = zip(self.sums or (0.0, 0.0), noises, strict=True)
            self.sums = [so_far + (noise + _result_noise(node)) for so_far, noise in sums]

    @property
    def rise(self) -> float:
        return self.sums[1] / self.sums[0] - 1 if self.sums[0] else math.inf


@dataclass(frozen=True)
class ShareWeightScales(CalibratedPass[_Noises]):
    """A scale for each channel spreads every channel over all codes, and that compresses worst.

    Attributes:
        max_rows: With more pixels or tokens than this, the chip does not wait for the weights.

    A layer of at least 4,096 weights gets one scale if the noise of its result rises by at most a
    tenth. All such layers together may cost the outputs 0.5 dB; beyond that, the worse half is
    dropped until they do not. A quantizer of the user's own is left as it is.
    """

    max_rows: int

    allowed_loss_db = 2 * _MOST_LOSS_DB

    def learns_from(self, batch: int) -> bool:
        return batch < _MOST_BATCHES

    def match(self, program: Program, calibration: Calibration) -> dict[Node, _Noises]:
        plain = (w for w in calibration.weights(program) if calibration.preset_of(w.layer) == INT8)
        return {w.layer: _Noises(w, self.max_rows) for w in filter(_would_shrink, plain)}

    def run(self, draft: Draft, seen: Mapping[Node, _Noises], calibration: Calibration) -> None:
        weights = (w for w in calibration.weights(draft.program) if w.layer in seen)
        rises = {w: seen[w.layer].rise for w in weights if seen[w.layer].sums}
        harmless = sorted((w for w in rises if rises[w] <= _MOST_RISE), key=rises.__getitem__)
        kept = harmless and harmless[: _within_loss(draft.program, harmless, calibration)]
        for weight, rise in rises.items():
            if weight in kept:
                weight.set_rounded(_with_one_scale(weight))
                draft.rewrites += 1
            else:
                why = f"it would add {rise:.0%} to the layer's noise"
                why = (
                    f"the outputs would lose over {_MOST_LOSS_DB} dB" if weight in harmless else why
                )
                draft.remark(weight.layer, f"not given one scale: {why}")


def _within_loss(program: Program, weights: Sequence[Weight], calibration: Calibration) -> int:
    """How many of the weights, halved until the outputs are nearly as accurate as without."""

    def sqnr_db(count: int) -> float:
        values = ((w, _with_one_scale(w).values.to(w.values.dtype)) for w in weights[:count])
        return calibration.sqnr_db(program, {operand(w.layer, 1): x for w, x in values})

    search = Search(sqnr_db, lambda tried: Cost(0, 0, -tried.candidate, sqnr_db=tried.result))

    def halving() -> Iterator[list[int]]:
        yield [0]
        search.goal, count = Goal(search.best.result - _MOST_LOSS_DB), len(weights)
        while count and not search.best.candidate:
            yield [count]
            count //= 2

    return search.run(halving()).candidate


def _would_shrink(weight: Weight) -> bool:
    coarser = (weight.steps.max() / weight.steps).log().mean().exp()
    return weight.values.numel() >= _FEWEST_WEIGHTS and bool(coarser >= _LEAST_COARSER)


def _with_one_scale(weight: Weight) -> Rounded:
    return Rounder(None).round(weight, weight.steps.max().expand_as(weight.steps))


def _noise(layer: Node, operands: Mapping[Node, Any], errors: Tensor) -> float:
    """The power that errors in its weight leave in a layer's result."""
    args: Any = map_arg(layer.args, operands.__getitem__)
    call: Any = layer.target
    return float(call(args[0], errors.to(args[0].dtype), None, *args[3:]).square().mean())


def _result_noise(layer: Node) -> float:
    """That of rounding its result, which happens after the activation if it has one."""
    user = only_user(layer)
    if user and not is_quantize(user):
        user = only_user(user)
    step = user.args[1] if user and is_quantize(user) else 0.0
    return step**2 / 12 if isinstance(step, float) else 0.0
