"""``core.leave_headroom``"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torchao.quantization.pt2e import MinMaxObserver

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.engine import Draft, Program
from et_passkit.quantization.observers import levels_of, observer_at

_HEADROOM = 1.5  # Half a bit of sixteen, for outliers that the calibration data did not hold.


class LeaveHeadroom(CalibratedPass[None]):
    """(low, high)  ->  (1.5 * low, 1.5 * high), for ranges of more than 8 bits"""

    allowed_loss_db = 4.0  # Half a bit is 3.5 dB.

    def match(self, program: Program, calibration: Calibration) -> dict[Node, None]:
        return dict.fromkeys(filter(_wide_observer, program.nodes()))

    def run(self, draft: Draft, seen: Mapping[Node, None], calibration: Calibration) -> None:
        for observer in set(map(_wide_observer, seen)):
            observer(torch.stack([observer.min_val, observer.max_val]) * _HEADROOM)
            draft.rewrites += 1


def _wide_observer(node: Node) -> Any:
    found = observer_at(node)
    is_wide = type(found) is MinMaxObserver and levels_of(found) > 256
    return found if is_wide and found.min_val <= found.max_val else None
