"""Run a plan's passes inside a real backend, wherever its toolchain opens a seam."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from torch.export import ExportedProgram

from et_passkit.contracts.errors import PasskitError, PasskitWarning
from et_passkit.engine import internals
from et_passkit.engine.program import Program
from et_passkit.planning.schedule import Schedule
from et_passkit.running.runner import Backend, Runner
from et_passkit.toolchain.base import Toolchain
from et_passkit.verification.evaluator import Kernel


@contextmanager
def seams_open(schedule: Schedule, toolchain: Toolchain) -> Iterator[set[str]]:
    """Gives the names of the passes that are still waiting for their seam.

    A plan without such passes leaves the backend as it is.
    """
    seams = _Seams(schedule, {step.name for step in schedule.steps if step.depth})
    with toolchain.open_seams(seams) if seams.waiting else nullcontext():
        try:
            yield seams.waiting
        except Exception:
            if seams.error:  # Every pass manager on the way has wrapped it in an error of its own.
                raise seams.error from seams.error.__cause__
            raise


@dataclass
class _Seams:
    schedule: Schedule
    waiting: set[str]
    error: Exception | None = None

    def run(
        self,
        seam: str,
        program: ExportedProgram,
        *,
        kernel: Kernel | None = None,
        cost: Callable[[ExportedProgram], float] | None = None,
    ) -> bool:
        given = Program(program, "delegate")
        try:
            schedule = self.schedule.at_seam(seam)
            self.waiting.difference_update(step.name for step in schedule.steps)
            result = Runner(schedule, given, None, Backend(kernel, cost)).run(schedule.steps)
        except (PasskitError, PasskitWarning) as error:
            self.error = error
            raise
        if result is not given:
            internals.restore(program, result.source)
        return result is not given
