"""The ways in which a target can be quantized."""

from __future__ import annotations

from collections.abc import Collection

from et_passkit.contracts.errors import PasskitError, did_you_mean
from et_passkit.contracts.spec import FLOAT, INT8, Preset, canonical
from et_passkit.planning.catalog import Catalog

_VENDORS_OWN = Preset(INT8, "The vendor's own 8-bit quantizer")


def presets_of(catalog: Catalog) -> dict[str, Preset]:
    return {preset.name: preset for preset in (_VENDORS_OWN, *catalog.target.presets)}


def preset_name(text: object, catalog: Catalog, also: Collection[str] = ()) -> str:
    """A preset's name, ``float`` or one of ``also``, however it was typed."""
    known = [*presets_of(catalog), FLOAT, *also]
    name = canonical(text) if isinstance(text, str) else ""
    if name not in known:
        raise PasskitError(
            f"{catalog.context.target} has no preset {text!r}.{did_you_mean(name, known)} "
            f"Give one of {', '.join(known)}."
        )
    return name
