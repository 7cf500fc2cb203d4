"""The values that a function discards, in which no error counts."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch.fx import Node

from et_passkit.engine import arguments, op_name

ALL = -math.inf, math.inf

# Beyond these, the function is constant to within half a step of 8 bits.
_FLAT_OUTSIDE = {
    "relu": (0.0, math.inf),
    "relu6": (0.0, 6.0),
    "hardswish": (-3.0, math.inf),
    "hardsigmoid": (-3.0, 3.0),
    "sigmoid": (-6.5, 6.5),
    "tanh": (-3.5, 3.5),
    "silu": (-8.0, math.inf),
    "gelu": (-4.0, math.inf),
}


def what_is_read(readers: Iterable[Node]) -> tuple[float, float]:
    """A value can be clamped to this range, and none of its readers will notice."""
    lows, highs = zip(*(list(map(_bounds, readers)) or [ALL]), strict=True)
    return min(lows), max(highs)


def _bounds(reader: Node) -> tuple[float, float]:
    if op_name(reader) == "hardtanh":
        return arguments(reader)["min_val"], arguments(reader)["max_val"]
    return _FLAT_OUTSIDE.get(op_name(reader), ALL)
