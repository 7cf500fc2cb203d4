"""Estimate the work of one call, so that a time limit needs no clock and results stay the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.utils.flop_counter import FlopCounterMode

from et_passkit.verification.interpreter import Eager

_PER_NODE = 2e6  # What a core computes in the 40 µs that interpreting a small node takes.


def operations(model: Eager, inputs: Sequence[Any]) -> float:
    """Floating-point operations, with an allowance for each node."""
    with FlopCounterMode(display=False) as counter:
        model(inputs)
    return counter.get_total_flops() + _PER_NODE * sum(1 for _ in model.program.nodes())
