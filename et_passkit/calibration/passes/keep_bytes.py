"""``core.keep_bytes``"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch.fx import Node

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.contracts.spec import INT8
from et_passkit.engine import Draft, Program, op_name, operand, value
from et_passkit.quantization import observers


class KeepBytes(CalibratedPass[None]):
    """Floats that were cast from uint8 get one code for each byte, whatever the data held."""

    allowed_loss_db = math.inf  # Dim photographs would favour a range that clips a bright one.

    def match(self, program: Program, calibration: Calibration) -> dict[Node, None]:
        return {
            nodes[0]: None
            for observer, nodes in observers.ranged_observers(program).items()
            if _is_cast_of_bytes(operand(nodes[0])) and calibration.preset_of(nodes[0]) == INT8
            if observers.levels_of(observer) == 256 and not observers.is_symmetric(observer)
            if observer.min_val >= 0 and 1 < observer.max_val <= 255  # Not a mask, and not shared.
        }

    def run(self, draft: Draft, seen: Mapping[Node, None], calibration: Calibration) -> None:
        ranges = dict.fromkeys(map(observers.observer_at, seen), (0.0, 255.0))
        observers.set_ranges(draft.program, ranges)
        draft.rewrites += len(ranges)


def _is_cast_of_bytes(node: Node) -> bool:
    while op_name(node) in ("permute", "movedim", "transpose", "view", "clone"):
        node = operand(node)
    return op_name(node) == "to" and getattr(value(operand(node)), "dtype", None) == torch.uint8
