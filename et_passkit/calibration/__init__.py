"""What a pass that sees data is written with; see docs/calibrated-passes.md."""

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.calibration.statistics import Gram, Histogram, Means, Ranges, Statistic
from et_passkit.calibration.weights import Rounded, Weight
from et_passkit.verification.abreast import Abreast

__all__ = [
    "Abreast",
    "CalibratedPass",
    "Calibration",
    "Gram",
    "Histogram",
    "Means",
    "Ranges",
    "Rounded",
    "Statistic",
    "Weight",
]
