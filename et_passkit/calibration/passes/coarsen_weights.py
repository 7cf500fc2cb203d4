"""``core.coarsen_weights``"""

from __future__ import annotations

import math
from collections.abc import Mapping

from torch.fx import Node

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.engine import Draft, Program


class CoarsenWeights(CalibratedPass[None]):
    """Give weights the fewer levels that ``auto`` chose, which a compressor packs better."""

    allowed_loss_db = math.inf  # The search has spent it, and holds the result to the budget.

    def match(self, program: Program, calibration: Calibration) -> dict[Node, None]:
        weights = calibration.weights(program)
        return {
            w.layer: None
            for w in weights
            if (calibration.levels_of(w) or math.inf) < w.largest_code
        }

    def run(self, draft: Draft, seen: Mapping[Node, None], calibration: Calibration) -> None:
        for weight in (w for w in calibration.weights(draft.program) if w.layer in seen):
            weight.set_steps(weight.steps_for(calibration.levels_of(weight) or weight.largest_code))
            draft.rewrites += 1
