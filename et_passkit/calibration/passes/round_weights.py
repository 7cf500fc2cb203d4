"""``core.round_weights``"""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Node

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.calibration.groups import TokenGram, rounded_in_groups
from et_passkit.calibration.rounding import Rounder, fitting
from et_passkit.calibration.statistics import Gram
from et_passkit.contracts.spec import INT8
from et_passkit.engine import Draft, Program

_MOST_BATCHES = 64


class RoundWeights(CalibratedPass[Gram | None]):
    """Let the weights not yet rounded make up for each error. Plain int8 stays the vendor's own.

    The method is GPTQ's, on the first 64 batches. It covers linear layers and 1-D and 2-D
    convolutions, with up to 8,192 inputs to an output and 2 GiB of statistics in all. Where weights
    have groups, it takes the loudest inputs first, lets each token count the same, and picks each
    group's scale again by what its errors cost.
    """

    def learns_from(self, batch: int) -> bool:
        return batch < _MOST_BATCHES

    def match(self, program: Program, calibration: Calibration) -> dict[Node, Gram | None]:
        wanted = (
            weight
            for weight in calibration.weights(program)
            if not calibration.is_settled(weight)
            if calibration.preset_of(weight.layer) != INT8 or calibration.levels_of(weight)
        )
        return {
            weight.layer: (TokenGram() if weight.is_grouped else Gram()) if fits else None
            for weight, fits in fitting(wanted)
        }

    def run(self, draft: Draft, seen: Mapping[Node, Gram | None], calibration: Calibration) -> None:
        for weight in (w for w in calibration.weights(draft.program) if w.layer in seen):
            if weight.is_grouped:
                rounded = rounded_in_groups(weight, seen[weight.layer])
            else:
                rounded = Rounder(seen[weight.layer]).round(weight, weight.steps)
            if rounded:
                weight.set_rounded(rounded)
                draft.rewrites += 1
