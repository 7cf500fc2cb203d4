"""Show the auditor the passes of ExecuTorch's QNN backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from et_passkit import Auditor
from et_passkit.engine import Program
from et_passkit_qualcomm import dialect, patches


def show_passes(auditor: Auditor) -> None:
    programs: dict[Any, ExportedProgram] = {}

    def remember(run: Callable[..., Any], manager: Any, program: Any, **options: Any) -> Any:
        programs[manager] = program
        return run(manager, program, **options)

    def on_module(run: Callable[..., Any], manager: Any, module: GraphModule) -> Any:
        program, graph = programs.pop(manager, None), Program(module)
        manager.passes = auditor.interleave(
            manager.passes,
            "post_quant" if graph.is_edge or graph.is_quantized else "pre_quant",
            "delegate" if graph.is_edge else "program",
            program=program,
            can_roll_back=program is None,  # The other two pipelines drop what their passes return.
            kernel=dialect.kernel if graph.is_edge else None,
        )
        return run(manager, module)

    def on_edge(run: Callable[..., Any], *args: Any, **options: Any) -> list[Any]:
        return auditor.interleave(
            run(*args, **options), "post_quant", takes_programs=True, kernel=dialect.kernel
        )

    auditor.wrap(patches.EXPORT_PASSES, remember)
    auditor.wrap(patches.PREPROCESS_PASSES, remember)
    auditor.wrap(patches.RUN_PASSES, on_module)
    auditor.wrap(patches.EDGE_PASSES, on_edge)
