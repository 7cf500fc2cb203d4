"""Measure quantized graphs against the float model, on batches that a pass did not learn from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from et_passkit.data.calls import Call
from et_passkit.data.streams import Feedback, Function, first_frames, has_state, in_closed_loop
from et_passkit.engine import Program
from et_passkit.engine.internals import pytree
from et_passkit.quantization.unrounded import unrounded
from et_passkit.verification import outputs
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.joins import Joins

MOST_MEASURED = 8
"""Batches, for one figure of a model without state."""

_STRETCHES, _SHORTEST = 6, 32  # A loud stretch would hide the drift in a quiet one.


class Referee:
    """``reference`` is run without its rounding. Raises `CannotRun`.

    Attributes:
        is_stream: The model has state, so it is played as one run and judged by stretches.
        chance_db: By how much two equally good graphs may differ.
        data: What the figures are measured on, in words.
    """

    def __init__(
        self,
        reference: Program,
        floats: Mapping[str, Any],
        batches: Sequence[Call],
        feedback: Feedback,
        learns_from: Callable[[int], bool],
    ) -> None:
        self._feedback, self.is_stream = feedback, has_state(reference, feedback)
        model = unrounded(reference, floats)
        if self.is_stream:
            calls = first_frames(unrounded(reference, floats), batches)
            self._stretch = math.ceil(len(calls) / min(_STRETCHES, len(calls) // _SHORTEST or 1))
            self.data = f"the worst stretch of a run of {len(calls)} frames"
        else:
            held_out = [k for k in range(len(batches)) if not learns_from(k)]
            chosen = itertools.islice(held_out or range(len(batches)), MOST_MEASURED)
            calls, self._stretch = [batches[k] for k in chosen], MOST_MEASURED
            kind = "held-out" if held_out else "calibration"
            self.data = f"{len(calls)} {kind} batch{'es' * (len(calls) > 1)}"
        self._batches = list(map(pytree.tree_leaves, calls))
        self._expected, joins = self._run(model), Joins(reference)
        self._parts = list(map(joins.parts, self._in_stretches(self._batches)))
        self.chance_db = outputs.chance_db(outputs.compare(self._expected[0], self._expected[0]))

    def sqnr_db(self, quantized: Program) -> float:
        return min(map(outputs.worst_db, self._expected, self._run(Eager(quantized)), self._parts))

    def _run(self, function: Function) -> list[outputs.Outputs]:
        return self._in_stretches(
            list(map(in_closed_loop(function, self._feedback), self._batches))
        )

    def _in_stretches(self, items: Sequence[Any]) -> list[Any]:
        return [items[k : k + self._stretch] for k in range(0, len(items), self._stretch)]
