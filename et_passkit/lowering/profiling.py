"""Add up a vendor's costs by the line of the model that causes them."""

from __future__ import annotations

from collections import defaultdict

from et_passkit.engine.ops import written_as
from et_passkit.quantization.layers import Layer, layer_of
from et_passkit.reporting.deployment import ProfileRow
from et_passkit.toolchain.parts import Estimate, OperatorCost


def profile_of(estimate: Estimate | None) -> list[ProfileRow]:
    """What the vendor's operators leave unexplained is a row without a location."""
    if estimate is None or not estimate.operators:
        return []
    lines: dict[Layer, list[OperatorCost]] = defaultdict(list)
    for cost in estimate.operators:
        lines[layer_of(cost.node)].append(cost)
    rows = [_row(layer, costs) for layer, costs in lines.items()]
    rest = estimate.value - sum(row.estimate for row in rows)
    if rest >= min(1, estimate.value / 1000):
        rows.append(ProfileRow(None, "", (), rest))
    return sorted(rows, key=lambda row: -row.estimate)


def _row(layer: Layer, costs: list[OperatorCost]) -> ProfileRow:
    bounds: dict[str, float] = defaultdict(float)
    for cost in costs:
        bounds[cost.bound] += cost.value
    operators = tuple(dict.fromkeys(written_as(cost.node) for cost in costs))
    return ProfileRow(*layer, operators, sum(bounds.values()), max(bounds, key=bounds.__getitem__))
