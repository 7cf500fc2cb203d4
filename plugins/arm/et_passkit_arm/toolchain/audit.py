"""Show the auditor the passes of ExecuTorch's Arm backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from et_passkit import Auditor
from et_passkit.engine import Program
from et_passkit_arm import dialect, patches
from et_passkit_arm.toolchain.seams import SeamPass


def show_passes(auditor: Auditor) -> None:
    def watched(passes: Sequence[Any], module: GraphModule) -> list[Any]:
        # All that follows partitioning lowers to TOSA, and the serialiser takes nothing else.
        program = Program(module)
        audited = auditor.interleave(
            [one for one in passes if not isinstance(one, SeamPass)],
            "post_quant" if program.is_edge or program.is_quantized else "pre_quant",
            "delegate" if program.is_edge else "program",
            can_roll_back=not program.is_edge,
            kernel=dialect.kernel if program.is_edge else None,
        )
        seams = [one for one in passes if isinstance(one, SeamPass)]  # The first pass and the last.
        return [*seams[:1], *audited, *seams[1:]]

    def on_program(
        run: Callable[..., Any], manager: Any, program: ExportedProgram, module: GraphModule
    ) -> Any:
        if module is program.graph_module:  # A branch gets a manager of modules, as below.
            manager.passes = watched(manager.passes, module)
        return run(manager, program, module)

    def on_module(manager_of: Callable[..., Any], passes: Sequence[Any]) -> Any:
        return lambda module: manager_of(watched(passes, module))(module)

    auditor.wrap(patches.RUN_ON_PROGRAM, on_program)
    auditor.wrap(patches.MODULE_MANAGER, on_module)
