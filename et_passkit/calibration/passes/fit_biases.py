"""``core.fit_biases``"""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor
from torch.fx import Node

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.contracts.spec import INT8
from et_passkit.engine import Draft, Program

_LARGEST_BIAS = 2**30  # In steps. It leaves half of a 32-bit accumulator for the products.


class FitBiases(CalibratedPass[None]):
    """A channel with tiny weights has a tiny scale for its bias too. Widen both until it fits."""

    def match(self, program: Program, calibration: Calibration) -> dict[Node, None]:
        return dict.fromkeys(_overflows(program, calibration))

    def run(self, draft: Draft, seen: Mapping[Node, None], calibration: Calibration) -> None:
        factors = _overflows(draft.program, calibration)
        for weight in (w for w in calibration.weights(draft.program) if w.layer in factors):
            weight.set_steps(weight.steps * factors[weight.layer])
            draft.rewrites += 1


def _overflows(program: Program, calibration: Calibration) -> dict[Node, Tensor]:
    factors = {
        w.layer: ((w.bias / w.bias_steps).abs() / _LARGEST_BIAS).clamp(min=1)
        for w in calibration.weights(program)
        if w.bias is not None and w.bias_steps is not None
        if calibration.preset_of(w.layer) != INT8
    }
    return {layer: factor for layer, factor in factors.items() if factor.max() > 1}
