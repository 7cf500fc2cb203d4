"""The backend's passes look weights up in the program that they were built with.

Our passes add weights later, both before and after `to_edge`.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_manager import PassManager


def bound_to(program: ExportedProgram, graph_pass: Any) -> Any:
    """For a pass that the user has built, and which stays as it is."""
    if isinstance(graph_pass, PassManager):
        manager = copy.copy(graph_pass)
        manager.passes = [bound_to(program, part) for part in graph_pass.passes]
        return manager
    graph_pass = inspect.unwrap(graph_pass)
    if stale := _programs_of(graph_pass):
        graph_pass = copy.copy(graph_pass)
        vars(graph_pass).update(dict.fromkeys(stale, program))
    return graph_pass


class Rebind(ExportedProgramPassBase):
    """Show the passes that follow the weights that edge passes have added."""

    def __init__(self, later: Sequence[Any]) -> None:
        self._later = later

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        for graph_pass in map(inspect.unwrap, self._later):
            for name, known in _programs_of(graph_pass).items():
                if exported_program.state_dict.keys() - known.state_dict.keys():
                    setattr(graph_pass, name, exported_program)
        return ExportedProgramPassResult(exported_program, False)


def _programs_of(graph_pass: Any) -> dict[str, ExportedProgram]:
    held = getattr(graph_pass, "__dict__", {})
    return {name: item for name, item in held.items() if isinstance(item, ExportedProgram)}
