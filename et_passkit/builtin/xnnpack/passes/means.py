"""Means as XNNPACK takes them: over the plane of an image, for many channels at once."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from et_passkit.builtin.xnnpack.passes.storage import TO_FIRST, TO_LAST
from et_passkit.engine import Program, is_static, require
from et_passkit.engine.values import limits_of

_LONGEST_SUM = 2**16  # XNNPACK adds values up in order, so its error grows with their number.


def require_summable(count: Any, program: Program) -> None:
    _, most = limits_of(count, program)
    if is_static(count):
        require(most and most // _first_stage(most) <= _LONGEST_SUM, f"it adds {most:,} values")
    else:
        require(most and most <= _LONGEST_SUM, f"it may add more than {_LONGEST_SUM:,} values")


def plane_means(image: Tensor) -> Tensor:
    """A large plane goes in two stages. The permutes move nothing where channels are last."""
    count, channels = math.prod(image.shape[2:]), image.shape[1]
    if is_static(count, channels) and count > _LONGEST_SUM:
        first = _first_stage(int(count))
        stripes = image.permute(TO_LAST).reshape(-1, first, 1, count // first * channels)
        sums = stripes.permute(TO_FIRST).mean([2, 3], True)
        image = sums.reshape(-1, count // first, 1, channels).permute(TO_FIRST)
    return image.mean([2, 3], True)


def _first_stage(count: int) -> int:
    return max(part for part in range(1, math.isqrt(count) + 1) if not count % part)
