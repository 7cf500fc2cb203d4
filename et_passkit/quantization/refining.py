"""What a preset gets from the host, beyond the vendor's quantizer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torchao.quantization.pt2e import MinMaxObserver

from et_passkit.contracts.spec import INT8
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.quantization.calibration import Call
from et_passkit.quantization.rounding import Rounder
from et_passkit.quantization.scheme import Scheme
from et_passkit.quantization.weights import Rounded, weights_of

_HEADROOM = 1.5  # Half a bit of sixteen, for outliers that the calibration data did not hold.


def leave_headroom(observed: torch.nn.Module) -> None:
    """Widen the ranges that have more than 8 bits."""
    observers: list[Any] = [m for m in observed.modules() if type(m) is MinMaxObserver]
    for observer in observers:
        is_wide = observer.quant_max - observer.quant_min > 255
        if is_wide and observer.min_val <= observer.max_val:
            observer(torch.stack([observer.min_val, observer.max_val]) * _HEADROOM)


def refined_weights(
    converted: Program, scheme: Scheme, calls: Sequence[Call]
) -> dict[str, Rounded]:
    """Make room for each bias, and round the weights outside int8 layers with compensation."""
    ours = [w for w in weights_of(converted) if scheme.preset_of(w.layer) != INT8]
    ours = [weight for weight in ours if weight.name not in scheme.weights]
    for weight in ours:
        weight.fit_bias()
    rounder = Rounder(converted, ours, map(pytree.tree_leaves, calls))
    return {
        **scheme.weights,
        **{weight.name: rounder.round(weight, weight.steps) for weight in ours},
    }
