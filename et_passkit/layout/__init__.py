"""Storage orders that are right on every graph and move the fewest bytes. See docs/layout.md."""

from et_passkit.layout.annotating import AssignLayout
from et_passkit.layout.boundary import ChannelsLastBoundary
from et_passkit.layout.cut import Cut
from et_passkit.layout.orders import CHANNELS_LAST
from et_passkit.layout.rules import LayoutRules, Pins, Traffic
from et_passkit.layout.storage import run_stored, stored_meaning

__all__ = [
    "CHANNELS_LAST",
    "AssignLayout",
    "ChannelsLastBoundary",
    "Cut",
    "LayoutRules",
    "Pins",
    "Traffic",
    "run_stored",
    "stored_meaning",
]
