"""A cost model for any backend that the runtime has."""

from __future__ import annotations

from et_passkit.accuracy import runtime
from et_passkit.accuracy.isolation import CAN_FORK, ToolError, isolated
from et_passkit.accuracy.simulation import CALL_SECONDS
from et_passkit.engine.ops import value
from et_passkit.engine.program import Program
from et_passkit.toolchain.parts import CostModel, Estimate, LoweredMethod
from et_passkit.verification.samples import stored_as


class RuntimeTimer(CostModel):
    """The whole program's milliseconds on this machine, with the threads that its backend takes."""

    def estimate(self, method: LoweredMethod) -> Estimate | None:
        loaded = method.serialise().buffer, method.name
        fakes = map(value, Program(method.program).user_inputs())
        inputs = list(map(stored_as, method.inputs, fakes))

        def milliseconds() -> float:
            timer = runtime.afresh(runtime.timer, *loaded) if CAN_FORK else runtime.timer(*loaded)
            return timer(inputs)

        try:
            return Estimate(isolated(milliseconds, CALL_SECONDS), "ms", is_timed=True)
        except ToolError:  # The check of accuracy says why the program does not run.
            return None
