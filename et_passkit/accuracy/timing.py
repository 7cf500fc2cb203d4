"""A cost model for any backend that the runtime has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from et_passkit.accuracy import runtime
from et_passkit.accuracy.isolation import CAN_FORK, ToolError, isolated
from et_passkit.accuracy.simulation import CALL_SECONDS
from et_passkit.engine.ops import value
from et_passkit.engine.program import Program
from et_passkit.toolchain.parts import CostModel, Estimate, LoweredMethod, OperatorCost
from et_passkit.verification.samples import stored_as


class RuntimeTimer(CostModel):
    """The whole program's milliseconds on this machine, with the threads that its backend takes."""

    def estimate(self, method: LoweredMethod) -> Estimate | None:
        pte, fakes = method.serialise().buffer, map(value, Program(method.program).user_inputs())
        inputs = list(map(stored_as, method.inputs, fakes))
        try:
            total, trace = isolated(lambda: self._run(pte, method.name, inputs), CALL_SECONDS)
        except ToolError:  # The check of accuracy says why the program does not run.
            return None
        return Estimate(total, "ms", operators=self._costs(method, total, trace), is_timed=True)

    def _run(self, pte: bytes, name: str, inputs: Sequence[Any]) -> tuple[float, bytes]:
        """In a process of its own: the milliseconds, and a trace for `_costs`."""
        timer = runtime.afresh(runtime.timer, pte, name) if CAN_FORK else runtime.timer(pte, name)
        return timer(inputs), b""

    def _costs(self, method: LoweredMethod, total: float, trace: bytes) -> Sequence[OperatorCost]:
        return ()
