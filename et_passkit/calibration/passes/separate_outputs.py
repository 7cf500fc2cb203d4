"""``core.separate_outputs``"""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Node

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.calibration.statistics import Ranges
from et_passkit.contracts.spec import FLOAT, INT8
from et_passkit.engine import Draft, Program
from et_passkit.verification.joins import Join, Joins

# How many times a part may fit into the joined range: it then loses three of its 8 bits, or five.
_HARMFUL, _RUINOUS = 8, 32


class SeparateOutputs(CalibratedPass[Ranges]):
    """A ``cat`` gives its parts one scale. Where that is too coarse for one, it leaves int8.

    quantize(cat(boxes, scores))  ->  cat(quantize(boxes), quantize(scores))
    """

    def learns_from(self, batch: int) -> bool:
        return True

    def match(self, program: Program, calibration: Calibration) -> dict[Node, Ranges]:
        joins = _in_int8(program, calibration)
        return {part: Ranges() for join in joins for part in join.parts}

    def run(self, draft: Draft, seen: Mapping[Node, Ranges], calibration: Calibration) -> None:
        for join in _in_int8(draft.program, calibration):
            parts = [seen[part] for part in join.parts if seen[part].low < seen[part].high]
            if len(parts) < 2:
                continue
            small = min(parts, key=_span)
            if _span(*parts) > _HARMFUL * _span(small):
                _separate(join, small, max(parts, key=_span), draft, calibration)


def _in_int8(program: Program, calibration: Calibration) -> list[Join]:
    return [join for join in Joins(program).values() if calibration.preset_of(join.last) == INT8]


def _span(*parts: Ranges) -> float:
    """A scale has a code for zero."""
    ends = [0.0, *(float(end) for part in parts for end in (part.low, part.high))]
    return max(ends) - min(ends)


def _separate(
    join: Join, small: Ranges, large: Ranges, draft: Draft, calibration: Calibration
) -> None:
    wide, has_integer_io = calibration.wide_preset, calibration.has_integer_io
    preset = (wide if wide != FLOAT else None) if has_integer_io else wide and FLOAT
    spans = (f"{float(part.low):.3g} to {float(part.high):.3g}" for part in (large, small))
    problem = f"values from {' with values from '.join(spans)}"
    if preset is None and has_integer_io and _span(small, large) > _RUINOUS * _span(small):
        raise calibration.refusal(
            f"An output is {join}, which joins {problem}. One scale of 8 bits would lose the "
            "latter, and the chip has no 16. Return the parts as outputs of their own, bring them "
            "to one range in the model, or leave out quantized_io."
        )
    if preset is None:
        draft.remark(join.last, f"joins {problem}, and must stay in int8")
        return
    for node in join.nodes:
        calibration.set_preset(node, preset)
    draft.remark(join.last, f"is in {preset}, since it joins {problem}")
    draft.rewrites += 1
