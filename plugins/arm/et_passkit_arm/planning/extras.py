"""Say which of the plugin's extras brings a tool that is not installed."""

from __future__ import annotations

import importlib.util
from functools import partial


def _missing(module: str, tool: str, extra: str) -> str | None:
    if importlib.util.find_spec(module):
        return None
    return f"{tool} is not installed. Install et-passkit-arm with its extra, [{extra}]."


missing_vela = partial(_missing, "ethosu", "Vela", "ethos-u")
missing_serializer = partial(_missing, "tosa_serializer", "Arm's TOSA serializer", "ethos-u")
missing_converter = partial(_missing, "model_converter", "Arm's model converter", "vgf")
