"""Lay out the plot of error by layer. Error grows upwards, so the axis of decibels points down."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from et_passkit.reporting.accuracy import LayerError

_WIDTH, _HEIGHT, _LEFT = 1000, 200, 48
_STEP_DB = 10
_SPAN_DB = 60  # Ten bits. A layer that is this far below the worst no longer matters.


@dataclass(frozen=True)
class Bar:
    layer: LayerError
    x: float
    y: float
    is_worst: bool


@dataclass(frozen=True)
class ErrorPlot:
    """``accumulated`` holds the points of a polyline, and ``ticks`` the height of each figure."""

    bars: list[Bar]
    bar_width: float
    accumulated: str
    ticks: dict[int, float]
    width: int = _WIDTH
    height: int = _HEIGHT
    left: int = _LEFT


def plot(layers: Sequence[LayerError]) -> ErrorPlot:
    ordered = sorted(layers, key=lambda layer: layer.position)
    figures = [db for layer in layers for db in (layer.harm_db, layer.accumulated_db)]
    top = _STEP_DB * math.floor(max(min(figures), -_STEP_DB) / _STEP_DB)
    bottom = min(top + _SPAN_DB, _STEP_DB * (math.floor(max(figures) / _STEP_DB) + 1))
    bottom, pitch = max(bottom, top + _STEP_DB), (_WIDTH - _LEFT) / len(layers)

    def y(decibels: float) -> float:
        return round(_HEIGHT * min(max((decibels - top) / (bottom - top), 0), 1), 1)

    bars = [
        Bar(layer, round(_LEFT + (k + 0.1) * pitch, 1), y(layer.harm_db), layer is layers[0])
        for k, layer in enumerate(ordered)
    ]
    points = (f"{bar.x + 0.4 * pitch:.1f},{y(bar.layer.accumulated_db)}" for bar in bars)
    ticks = {figure: y(figure) for figure in range(top, bottom + 1, _STEP_DB)}
    return ErrorPlot(bars, round(0.8 * pitch, 2), " ".join(points), ticks)
