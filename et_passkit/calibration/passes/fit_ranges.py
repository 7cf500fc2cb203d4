"""``core.fit_ranges``"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.calibration.passes.discarding import ALL, what_is_read
from et_passkit.calibration.statistics import Histogram, Statistic
from et_passkit.contracts.spec import INT8
from et_passkit.engine import MOVEMENTS, Draft, Program, op_name, operand, users
from et_passkit.quantization import observers
from et_passkit.quantization.observers import Range

_SHUT = 1 / 512  # A gate below this rounds to zero.
_GATE_STEPS = 3  # A layer that restores a scale, a sigmoid or a clamp, and the product.
_ENDS = torch.logspace(-2, 0, 64, dtype=torch.float64)  # What is tried, as shares of the extremes.


@dataclass
class _Kept(Statistic):
    """Adds one node's values to its observer's histogram, without what its readers discard."""

    histogram: Histogram
    bounds: Range = ALL
    gated: Node | None = None

    def add(self, node: Node, operands: Mapping[Node, Any], result: Any) -> None:
        if self.gated:
            (gate,) = (operands[n] for n in node.all_input_nodes if n is not self.gated)
            result = operands[self.gated].where(gate.abs() > _SHUT, 0)
        self.histogram.add(node, operands, result.clamp(*self.bounds))


class FitRanges(CalibratedPass[tuple[_Kept, ...]]):
    """Give each scale of 8 bits the range with the least squared error in what is read of it.

    The model's outputs keep their whole range, since their largest values are the answer.
    """

    def __init__(self) -> None:
        self._histograms: dict[str, Histogram] = {}  # By the name of an observer's first node.

    def match(self, program: Program, calibration: Calibration) -> dict[Node, tuple[_Kept, ...]]:
        seen: dict[Node, tuple[_Kept, ...]] = {}
        for observer, nodes in observers.ranged_observers(program).items():
            is_int8 = all(calibration.preset_of(node) == INT8 for node in nodes)
            if is_int8 and observers.levels_of(observer) <= 256:
                histogram = self._histograms[nodes[0].name] = Histogram()
                for at, statistic in (_watch(node, histogram) for node in nodes):
                    seen[at] = (*seen.get(at, ()), statistic)
        return seen

    def run(
        self, draft: Draft, seen: Mapping[Node, tuple[_Kept, ...]], calibration: Calibration
    ) -> None:
        ranges = {}
        for observer, nodes in observers.ranged_observers(draft.program).items():
            if (histogram := self._histograms.get(nodes[0].name)) and histogram.counts.any():
                is_whole = any(map(_is_returned, nodes))
                whole = float(observer.min_val), float(observer.max_val)
                ranges[observer] = whole if is_whole else _least_error(histogram, observer)
        observers.set_ranges(draft.program, ranges)
        draft.rewrites += len(ranges)


def _watch(node: Node, histogram: Histogram) -> tuple[Node, _Kept]:
    """A value that a gate of its own shuts off is watched at their product."""
    readers = users(node)
    products = [r for r in readers if op_name(r) == "mul" and len(r.all_input_nodes) == 2]
    if len(readers) == 2 and len(products) == 1 and _is_gate_of(node, products[0]):
        return products[0], _Kept(histogram, gated=node)
    while node.op == "call_module":  # An observer is not run.
        node = operand(node)
    return node, _Kept(histogram, what_is_read(readers))


def _is_gate_of(node: Node, product: Node) -> bool:
    (gate,) = (source for source in product.all_input_nodes if source is not node)
    names: list[str] = []
    while gate is not node and gate.op.startswith("call") and len(names) < _GATE_STEPS:
        names += [op_name(gate)] * (gate.op == "call_function")
        gate = gate.all_input_nodes[0] if gate.all_input_nodes else product
    return gate is node and names[:1] in (["sigmoid"], ["hardsigmoid"], ["hardtanh"])


def _is_returned(node: Node) -> bool:
    passing = (u for u in node.users if op_name(u) in MOVEMENTS or u.op == "call_module")
    return any(user.op == "output" for user in node.users) or any(map(_is_returned, passing))


def _least_error(histogram: Histogram, observer: Any) -> Range:
    counts, width = histogram.counts.double(), 2 * histogram.limit / len(histogram.counts)
    centres = (torch.arange(len(counts)) + 0.5) * width - histogram.limit
    used = centres[counts > 0]
    lows, highs = (
        _ENDS * (used[0] - width / 2).clamp(max=0),
        _ENDS * (used[-1] + width / 2).clamp(min=0),
    )
    if observers.is_symmetric(observer):
        highs = highs.maximum(-lows)
        lows = -highs

    def clipped(excess: Tensor) -> Tensor:
        return excess.clamp(min=0).square() @ counts

    steps = (highs - lows[:, None]) / (observers.levels_of(observer) - 1)
    errors = steps.square() / 12 * (counts.sum() - histogram.zeros)
    errors += clipped(lows[:, None] - centres)[:, None] + clipped(centres - highs[:, None])
    if observers.is_symmetric(observer):
        errors = errors.where(torch.eye(len(_ENDS), dtype=torch.bool), math.inf)
    low, high = divmod(int(errors.argmin()), len(_ENDS))
    return float(lows[low]), float(highs[high])
