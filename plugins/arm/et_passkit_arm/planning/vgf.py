"""The passes and presets that help on Arm's VGF. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from et_passkit_arm.planning import legal, rules

CHIP = "vgf"
PARTITIONER = "executorch.backends.arm.vgf.partitioner.VgfPartitioner"
_LEGAL = legal.passes(is_u55=False)  # It has the U85's partitioner, but takes 1-D pools.
CORE_PASSES: dict[str, dict[str, Any]] = _LEGAL | {
    "core.split_pools": _LEGAL["core.split_pools"]
    | {"when": [one for one in _LEGAL["core.split_pools"]["when"] if "1d" not in one]},
    "core.bound_masks": {"leak": 1e-7},  # Below what float32 resolves.
    "core.respell_operators": {"when": [*_LEGAL["core.respell_operators"]["when"], "log10"]},
    "core.fold_space_to_depth": {},
    "core.fold_channel_shuffle": {},
    "core.hoist_slices": {},
    "core.fold_layer_norm_affine": {},
}
# Codes gain more from a shallower mask than they lose to its leak.
PRESETS = [
    replace(preset, options={**preset.options, "core.bound_masks": {"leak": 1e-3}})
    for preset in (rules.INT8, *rules.PRESETS)
]
SPEED_PASSES = {"arm.expand_layer_norm"}
