"""The cost model ``time``: the program, timed on one thread of this machine."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

from et_passkit import Estimate, LoweredMethod, OperatorCost, RuntimeTimer
from et_passkit.accuracy.execution import delegates_of
from et_passkit.accuracy.runtime import loaded_program, timer
from et_passkit.builtin.xnnpack import patches
from et_passkit.builtin.xnnpack.toolchain.attribution import Event, operator_costs
from et_passkit.engine import Program

_TRACED_CALLS = 3


class RuntimeTime(RuntimeTimer):
    """It sets the threads, and traces the time to operators."""

    def estimate(self, method: LoweredMethod) -> Estimate | None:
        backends = {delegate.backend_id for delegate in delegates_of(Program(method.program))}
        return super().estimate(method) if backends <= {"XnnpackBackend"} else None

    def _run(self, pte: bytes, name: str, inputs: Sequence[Any]) -> tuple[float, bytes]:
        threads, set_threads = patches.THREAD_COUNT.load()(), patches.SET_THREADS.load()
        set_threads(1)
        try:
            return timer(pte, name)(inputs), _traced(pte, name, inputs)
        finally:
            set_threads(threads)  # Where the system has no fork, this is the user's process.

    def _costs(self, method: LoweredMethod, total: float, trace: bytes) -> Sequence[OperatorCost]:
        return operator_costs(Program(method.program), _events(trace), total)


def _traced(pte: bytes, name: str, inputs: Sequence[Any]) -> bytes:
    method = (program := loaded_program(pte, enable_etdump=True)).load_method(name)
    for _ in range(_TRACED_CALLS):
        method.execute(inputs)
    with tempfile.TemporaryDirectory() as folder:
        program.write_etdump_result_to_file(f"{folder}/trace", f"{folder}/values")
        return Path(folder, "trace").read_bytes()


def _events(trace: bytes) -> list[Event]:
    """The least time of each operator, over calls that all run the same ones."""
    runs = (run for run in deserialize_from_etdump_flatcc(trace).run_data if run.name == "Execute")
    calls = [[e.profile_event for e in run.events or () if e.profile_event] for run in runs]
    alike = [call for call in calls if len(call) == len(calls[-1])]
    return [
        Event(
            *(same[0].instruction_id, same[0].name or "", same[0].delegate_debug_id_str or ""),
            min(event.end_time - event.start_time for event in same),
        )
        for same in zip(*alike, strict=True)
    ]
