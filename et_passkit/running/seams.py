"""Run a plan's passes inside a real backend, wherever its toolchain opens a seam."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch.export import ExportedProgram

from et_passkit.contracts.errors import PasskitError, PasskitWarning
from et_passkit.engine import internals
from et_passkit.engine.program import Program
from et_passkit.planning.pipeline import Pipeline
from et_passkit.running.runner import Backend, Runner
from et_passkit.toolchain import Toolchain
from et_passkit.verification.evaluator import Kernel


@contextmanager
def seams_open(pipeline: Pipeline, toolchain: Toolchain) -> Iterator[None]:
    """A plan without such passes leaves the backend as it is."""
    if not any(step.depth for step in pipeline.steps):
        yield
        return
    seams = _Seams(pipeline)
    with toolchain.open_seams(seams):
        try:
            yield
        except Exception:
            if seams.error:  # Every pass manager on the way has wrapped it in an error of its own.
                raise seams.error from seams.error.__cause__
            raise


@dataclass
class _Seams:
    pipeline: Pipeline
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
            pipeline = self.pipeline.at_seam(seam)
            result = Runner(pipeline, given, None, Backend(kernel, cost)).run(pipeline.steps)
        except (PasskitError, PasskitWarning) as error:
            self.error = error
            raise
        if result is not given:
            internals.restore(program, result.source)
        return result is not given
