"""``core.share_weight_scales``"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from et_passkit.engine import Draft, GraphPass, Program, only_user, operand
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import written_as
from et_passkit.engine.provenance import locate
from et_passkit.quantization.calibration import Call
from et_passkit.quantization.layers import is_quantize
from et_passkit.quantization.unrounded import rounding_only_at
from et_passkit.quantization.weights import Rounded, Weight
from et_passkit.reporting.records import Remark
from et_passkit.verification.evaluator import CannotRun, Semantics
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.noise import EXACT_DB, Noise

SHARE_SCALES = "core.share_weight_scales"
_MOST_RISE = 0.1  # Of the noise in one layer's rounded result.
_MOST_LOSS_DB = 0.5  # Of the model's outputs. Errors in weights add up where pixels are pooled.
_FEWEST_WEIGHTS = 4096  # Fewer are read while the layer before still computes.
_LEAST_COARSER = 1.1  # On average over the channels. This saves about 2% of the bits.
_MOST_BATCHES = 8


@dataclass(frozen=True)
class Shared:
    """The weights that got one scale, the figures for them, and why the others did not."""

    weights: Mapping[str, Rounded] = field(default_factory=dict)
    figures: str = ""
    remarks: tuple[Remark, ...] = ()


@dataclass(frozen=True)
class ShareWeightScales(GraphPass):
    """A scale for each channel spreads every channel over all codes, and that compresses worst.

    Attributes:
        max_rows: With more pixels or tokens than this, the chip does not wait for the weights.
    """

    max_rows: int

    def run(self, draft: Draft) -> None:
        """There are no scales yet. `lower` calls `choose` once it has calibrated."""

    def choose(
        self, converted: Program, weights: Sequence[Weight], calls: Sequence[Call]
    ) -> Shared:
        batches = [pytree.tree_leaves(call) for call in calls[:_MOST_BATCHES]]
        try:
            rises = self._rises(converted, list(filter(_would_shrink, weights)), batches)
            harmless = sorted((w for w in rises if rises[w] <= _MOST_RISE), key=rises.__getitem__)
            kept, figures = _within_loss(converted, harmless, batches)
        except CannotRun:  # Nothing can be measured, so the vendor's choice stands.
            return Shared()
        reasons = {w: f"it would add {rise:.0%} to the layer's noise" for w, rise in rises.items()}
        reasons |= dict.fromkeys(harmless, f"the outputs would lose over {_MOST_LOSS_DB} dB")
        remarks = (
            Remark(
                w.layer.name, written_as(w.layer), f"not given one scale: {why}", locate(w.layer)
            )
            for w, why in reasons.items()
            if w not in kept
        )
        return Shared({w.name: _with_one_scale(w) for w in kept}, figures, tuple(remarks))

    def _rises(
        self, converted: Program, weights: Sequence[Weight], batches: Sequence[Sequence[Any]]
    ) -> dict[Weight, float]:
        """For the layers that wait, by what share one scale raises the noise of the result."""
        watched = {weight.layer: weight for weight in weights}
        sums: dict[Weight, tuple[float, float]] = {}

        def watch(node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
            weight = watched.get(node)
            if weight and result.numel() <= self.max_rows * len(weight.values):
                own, one = (
                    _noise(node, operands, rounded.values - weight.values) + _result_noise(node)
                    for rounded in (_nearest(weight, weight.steps), _with_one_scale(weight))
                )
                before, after = sums.get(weight, (0.0, 0.0))
                sums[weight] = before + own, after + one
            return result

        run = Eager(converted, rounding_only_at(converted, ()).with_hook(watch))
        for batch in batches if watched else ():
            run(batch)
        return {w: one / own - 1 if own else math.inf for w, (own, one) in sums.items()}


def _within_loss(
    converted: Program, weights: list[Weight], batches: Sequence[Sequence[Any]]
) -> tuple[list[Weight], str]:
    """The first so many weights, halved until the outputs are nearly as accurate as without."""
    if not weights:
        return [], ""
    exact = list(map(Eager(converted, rounding_only_at(converted, ())), batches))

    def sqnr_db(shared: Sequence[Weight]) -> float:
        values = {operand(w.layer, 1): _with_one_scale(w).values.to(w.values.dtype) for w in shared}
        semantics = Semantics().with_hook(lambda node, _, result: values.get(node, result))
        return _worst_db(exact, list(map(Eager(converted, semantics), batches)))

    before = sqnr_db(())
    while weights:
        if (after := sqnr_db(weights)) >= before - _MOST_LOSS_DB:
            return weights, f"on calibration batches, SQNR goes from {before:.1f} to {after:.1f} dB"
        weights = weights[: len(weights) // 2]
    return [], ""


def _worst_db(expected: Sequence[Sequence[Any]], actual: Sequence[Sequence[Any]]) -> float:
    """Of the float outputs, each over all batches."""
    noises: dict[int, Noise] = defaultdict(Noise)
    for batch in zip(expected, actual, strict=True):
        for position, (exact, found) in enumerate(zip(*batch, strict=True)):
            if isinstance(exact, Tensor) and exact.is_floating_point():
                noises[position].add(exact, found)
    return min((noise.sqnr_db for noise in noises.values()), default=EXACT_DB)


def _would_shrink(weight: Weight) -> bool:
    coarser = (weight.steps.max() / weight.steps).log().mean().exp()
    return weight.values.numel() >= _FEWEST_WEIGHTS and bool(coarser >= _LEAST_COARSER)


def _with_one_scale(weight: Weight) -> Rounded:
    return _nearest(weight, weight.steps.max().expand_as(weight.steps))


def _nearest(weight: Weight, steps: Tensor) -> Rounded:
    codes = (weight.values.flatten(1) / steps[:, None]).round()
    return Rounded(
        codes.clamp(-weight.largest_code, weight.largest_code).view_as(weight.values), steps
    )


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
