"""``core.calibrate_masks``"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.calibration.passes.idle_masks import pad_for
from et_passkit.calibration.statistics import Statistic
from et_passkit.engine import Draft, Program, is_tensor, op_name, operand, users, value
from et_passkit.engine.forks import store
from et_passkit.passes.attention_masks import (
    BOUND_WHEN_CALIBRATING,
    HIDES_WHERE_TRUE,
    HIDING,
    Fill,
    MaskedSoftmax,
    built_from,
)

_LEAK = 1 / 512  # The weight that hidden scores may get together: half a step of 8 bits.
_HEADROOM = 1.25  # For scores that spread further than in the batches that were measured.
_FILLERS = ("masked_fill", "where", "full", "full_like", "scalar_tensor")


class _Values(Statistic):
    """The latest value, and which of 0, 1, -1 and any other number (None) have been seen."""

    def __init__(self) -> None:
        self.kinds: set[int | None] = set()

    def add(self, node: Node, operands: Mapping[Node, Any], result: Any) -> None:
        self.latest = result.detach().clone()
        counts = {number: int((result == number).sum()) for number in (0, 1, -1)}
        self.kinds |= {number for number, count in counts.items() if count}
        self.kinds |= {None} if sum(counts.values()) < result.numel() else set()


class _Depth(Statistic):
    """What hides the scores of every batch. None if the masks were only ever an offset."""

    def __init__(self, softmax: MaskedSoftmax, values: Mapping[Node, _Values]) -> None:
        self._softmax, self._values = softmax, values
        self.depth: float | None = None

    def add(self, node: Node, operands: Mapping[Node, Any], result: Any) -> None:
        softmax = self._softmax
        scores = softmax.scores(*(self._values[source].latest for source in softmax.operands))
        for added in (self._values[mask].latest for mask in _added(softmax)):
            if added.max() <= HIDING:  # It is an offset, or this batch shows nothing.
                return
            scores = scores + added.where(added > HIDING, 0)
        spread = float((scores.amax(softmax.dim) - scores.amin(softmax.dim)).max())
        # A fill is no offset: it must lie below the scores themselves.
        is_filled = any(isinstance(step, Fill) for step in softmax.steps)
        reach = max(spread, -float(scores.min()) * is_filled)
        depth = _HEADROOM * reach + math.log(scores.shape[softmax.dim] / _LEAK)
        self.depth = max(depth, self.depth or 0)


Seen = tuple[_Values | None, _Depth | None]


class CalibrateMasks(CalibratedPass[Seen]):
    """Make the masks that ``core.bound_masks`` marked as shallow as the data allow.

    softmax(s + (1 - keep) * -1e9)  ->  softmax(s + (1 - keep) * -30)

    The depth is 1.25 times the widest row of scores, plus ln(512 * keys). Once quantized, a row
    that such a mask hides wholly attends to all keys by their scores.
    """

    keeps_meaning = False  # A score that is higher than any in the data can show through.

    def learns_from(self, batch: int) -> bool:
        return True

    def match(self, program: Program, calibration: Calibration) -> dict[Node, Seen]:
        marked = _marked(program)
        switches = (operand(node) for node in _builders(marked) if _has_huge_factor(node))
        read = (node for softmax in marked for node in (*softmax.operands, *_added(softmax)))
        conditions = (node for node in program.graph.nodes if HIDES_WHERE_TRUE in node.meta)
        values = {node: _Values() for node in (*switches, *read, *conditions)}
        depths = {softmax.node: _Depth(softmax, values) for softmax in marked}
        return {node: (values.get(node), depths.get(node)) for node in (*values, *depths)}

    def run(self, draft: Draft, seen: Mapping[Node, Seen], calibration: Calibration) -> None:
        program, marked = draft.program, _marked(draft.program)
        kinds = {node: values.kinds for node, (values, _) in seen.items() if values}
        masks = [mask for softmax in marked for mask in _added(softmax)]
        masks += [node for node in seen if HIDES_WHERE_TRUE in node.meta]
        if pad_for([mask for mask in masks if kinds[mask] <= {0}], program, calibration):
            self.allowed_loss_db = math.inf  # These data cannot show what the range is for.
        depths = [depth.depth or math.inf for _, depth in seen.values() if depth]
        if (depth := max(depths, default=math.inf)) == math.inf:
            return
        raised = partial(_raised, depth)
        for node in _builders(marked):
            if node.op == "placeholder":  # Later, quantizing it saturates it at the same depth.
                calibration.observe_as(node, raised)
            elif node.op == "get_attr":
                store(program, node, raised(program.stored(node).detach()))
            elif _has_huge_factor(node):  # As in (1 - keep) * -1e9, or (keep - 1) * 1e9.
                factor: Any = node.args[1]
                if kinds[operand(node)] <= {0, -math.copysign(1, factor)}:
                    node.args = operand(node), min(max(factor, -depth), depth)
            elif op_name(node) in _FILLERS:
                node.args = tuple(map(raised, node.args))


def _marked(program: Program) -> list[MaskedSoftmax]:
    nodes = (node for node in program.graph.nodes if BOUND_WHEN_CALIBRATING in node.meta)
    return [MaskedSoftmax.marked(node, program) for node in nodes]


def _added(softmax: MaskedSoftmax) -> list[Node]:
    return [step for step in softmax.steps if isinstance(step, Node)]


def _raised(depth: float, item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.where(item > HIDING, item.clamp(min=-depth))
    return max(item, -depth) if isinstance(item, float | int) and item <= HIDING else item


def _has_huge_factor(node: Node) -> bool:
    factor = node.args[1] if op_name(node) == "mul" and isinstance(node.args[0], Node) else None
    return isinstance(factor, float | int) and abs(factor) >= -HIDING


def _builders(marked: list[MaskedSoftmax]) -> set[Node]:
    """The nodes that only ever feed these masks."""
    regions = {node for softmax in marked for node in softmax.region}
    masks = [mask for softmax in marked for mask in _added(softmax)]
    operands = (source for node in regions for source in filter(is_tensor, node.all_input_nodes))
    masks += [source for source in operands if value(source).numel() == 1]
    found = set(regions)
    for node in sorted({n for mask in masks for n in built_from(mask) or ()}, reverse=True):
        if is_tensor(node) and value(node).is_floating_point() and found.issuperset(users(node)):
            found.add(node)
    return found
