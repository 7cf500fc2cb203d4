"""Insert a plan's passes into the pipeline of ExecuTorch's Arm backend, for one lowering.

``register_pass_insertions_before`` and ``_after`` would reach every lowering of every thread. These
are the same insertions, made on each pass manager where it takes over the registered ones.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from et_passkit import Seams
from et_passkit_arm import dialect, patches
from et_passkit_arm.planning.rules import EDGE, TOSA


@dataclass
class SeamPass:
    """The manager sets ``exported_program`` before each call, except in a branch."""

    seams: Seams
    seam: str
    options: dict[str, Any]
    exported_program: ExportedProgram | None = None

    def __post_init__(self) -> None:
        self.__name__ = f"et-passkit's seam {self.seam}"

    def __call__(self, module: GraphModule) -> PassResult:
        program = self.exported_program
        if program is None:
            return PassResult(module, False)
        modified = self.seams.run(self.seam, program, **self.options)
        return PassResult(program.graph_module, modified)


def opened(
    seams: Seams,
    compile_spec: Any,
    new_cost: Callable[[], Callable[[ExportedProgram], float] | None],
) -> AbstractContextManager[None]:
    """``new_cost`` gives the estimate for one delegate."""

    def insert(configure: Callable[..., None], manager: Any, program: ExportedProgram) -> None:
        if manager.tosa_spec != compile_spec.tosa_spec:  # Another partitioner's delegate.
            return configure(manager, program)
        manager.insert_passes_before(patches.FIRST_PASS.load(), [SeamPass(seams, EDGE, {})])
        configure(manager, program)
        last = SeamPass(seams, TOSA, {"kernel": dialect.kernel, "cost": new_cost()})
        return manager.insert_passes_after(patches.LAST_PASS.load(), [last])

    return patches.INSERT_PASSES.wrapped(insert)
