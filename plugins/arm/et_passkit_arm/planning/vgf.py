"""What Arm's VGF needs installed, and the passes that help there. Nothing here imports torch."""

from __future__ import annotations

import importlib.util
from typing import Any

from et_passkit_arm.planning import legal, rules

CHIP = "vgf"
PARTITIONER = "executorch.backends.arm.vgf.partitioner.VgfPartitioner"
PRESETS = rules.PRESETS
CORE_PASSES: dict[str, dict[str, Any]] = legal.passes(is_u55=False)


def missing() -> str | None:
    if importlib.util.find_spec("model_converter") is None:
        return (
            "Arm's model converter is not installed. Install et-passkit-arm with its extra, [vgf], "
            "into the environment that runs this."
        )
    return None
