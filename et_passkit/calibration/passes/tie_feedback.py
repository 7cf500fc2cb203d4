"""``core.tie_feedback``"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch.fx import Node

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.engine import Draft, Program
from et_passkit.quantization import observers


class TieFeedback(CalibratedPass[None]):
    """State that leaves through one port and returns through another gets one scale at both."""

    allowed_loss_db = float("inf")  # Firmware copies the codes, so they must mean the same.

    def match(self, program: Program, calibration: Calibration) -> dict[Node, None]:
        return {node: None for ends in _ends(program, calibration) for node in ends}

    def run(self, draft: Draft, seen: Mapping[Node, None], calibration: Calibration) -> None:
        for ends in _ends(draft.program, calibration):
            both: list[Any] = list(map(observers.observer_at, ends))
            whole = min(float(o.min_val) for o in both), max(float(o.max_val) for o in both)
            observers.set_ranges(draft.program, dict.fromkeys(both, whole))
            draft.rewrites += 1


def _ends(program: Program, calibration: Calibration) -> Iterator[list[Node]]:
    """The observers of each fed input and of its output, where they are of one kind."""
    if not calibration.feedback:
        return
    ranged = observers.ranged_observers(program)
    for taken, made in calibration.feedback.items():
        ends = [*program.user_inputs()[taken].users, program.user_outputs()[made]]
        ends = [node for node in ends if observers.observer_at(node) in ranged]
        if len(ends) > 1 and len({observers.observer_at(node).dtype for node in ends}) == 1:
            yield ends
