"""Say which of the plugin's extras brings a tool that is not installed."""

from __future__ import annotations

import importlib.util
from functools import partial


def _missing(module: str, problem: str, extra: str) -> str | None:
    if importlib.util.find_spec(module):
        return None
    return f"{problem}. Install et-passkit-arm with its extra, [{extra}], into this environment."


missing_vela = partial(_missing, "ethosu", "Vela is not installed", "ethos-u")
missing_serializer = partial(
    _missing, "tosa_serializer", "Arm's TOSA serializer is not installed", "ethos-u"
)
missing_converter = partial(
    _missing, "model_converter", "Arm's model converter is not installed", "vgf"
)
