"""Lay out the plot of accuracy against cost. The best mixes lie towards the top left."""

from __future__ import annotations

import math
from dataclasses import dataclass

from et_passkit.reporting.quantization import Candidate, Quantization
from et_passkit.reporting.tables import amount

_WIDTH, _HEIGHT, _LEFT, _RIGHT = 1000, 240, 56, 60
_STEP_DB, _SPAN_DB = 5, 30  # Float has no noise, and would leave no room for the other points.
_COST_TICKS = 5


@dataclass(frozen=True)
class Dot:
    candidate: Candidate
    x: float
    y: float


@dataclass(frozen=True)
class CostPlot:
    """``predicted`` holds the points of a polyline. The ticks give the place of each figure."""

    dots: list[Dot]
    predicted: str
    budget: float
    decibels: dict[int, float]
    costs: dict[str, float]
    width: int = _WIDTH
    height: int = _HEIGHT
    left: int = _LEFT


def cost_plot(search: Quantization) -> CostPlot:
    budget, ordered = search.min_sqnr_db or 0, sorted(search.candidates, key=lambda c: c.cost)
    figures = [budget, *(candidate.sqnr_db for candidate in ordered)]
    bottom = _STEP_DB * math.floor(max(min(figures), budget - _SPAN_DB) / _STEP_DB)
    top = _STEP_DB * (math.floor(min(max(figures), budget + _SPAN_DB) / _STEP_DB) + 1)
    least, most = 0.95 * ordered[0].cost, 1.02 * ordered[-1].cost or 1

    def x(cost: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * (cost - least) / (most - least), 1)

    def y(decibels: float) -> float:
        return round(_HEIGHT * min(max((top - decibels) / (top - bottom), 0), 1), 1)

    dots = [Dot(candidate, x(candidate.cost), y(candidate.sqnr_db)) for candidate in ordered]
    costs = (least + (most - least) * k / _COST_TICKS for k in range(_COST_TICKS + 1))
    return CostPlot(
        dots,
        " ".join(f"{dot.x},{dot.y}" for dot in dots if not dot.candidate.is_lowered),
        y(budget),
        {figure: y(figure) for figure in range(bottom, top + 1, _STEP_DB)},
        {amount(float(f"{cost:.3g}")): x(cost) for cost in costs},
    )
