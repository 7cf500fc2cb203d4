"""Passes that change nothing, and show the auditor what the pass before them left."""

from __future__ import annotations

import copy
from collections.abc import Callable

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from et_passkit.engine import internals
from et_passkit.engine.program import Program

Look = Callable[[Callable[[], GraphModule | ExportedProgram]], Program | None]
"""Is given a way to get the present program. It may give an earlier one to go back to."""


class ModuleCheckpoint:
    """For a manager of graph modules. Arm's sets ``exported_program`` before each call."""

    def __init__(self, look: Look, program: ExportedProgram | None) -> None:
        self._look, self.exported_program = look, program

    def __call__(self, module: GraphModule) -> PassResult:
        program = self.exported_program
        earlier = self._look(
            lambda: module if program is None else internals.with_module(copy.copy(program), module)
        )
        if earlier is None:
            return PassResult(module, False)
        if program is not None:
            internals.restore(program, earlier.source)
        return PassResult(earlier.module, True)


class ProgramCheckpoint(ExportedProgramPassBase):
    def __init__(self, look: Look) -> None:
        self._look = look

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        if earlier := self._look(lambda: exported_program):
            internals.restore(exported_program, earlier.source)
        return ExportedProgramPassResult(exported_program, earlier is not None)
