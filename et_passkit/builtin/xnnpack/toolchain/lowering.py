"""XNNPACK's stock partitioner and quantizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.configs import (
    get_transform_passes,
    get_xnnpack_edge_compile_config,
)
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from torch.export import ExportedProgram

from et_passkit import Auditor, Context, PasskitError, Seams, Toolchain
from et_passkit.builtin.xnnpack import patches
from et_passkit.builtin.xnnpack.toolchain import audit, presets, tied_weights
from et_passkit.planning.target_options import SRAM, heap_refusal


class Xnnpack(Toolchain):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if SRAM in context.options:  # The lowering would end with this, perhaps after minutes.
            raise PasskitError(heap_refusal("XNNPACK"))

    def partitioner(self, quantized: bool) -> XnnpackPartitioner:
        return XnnpackPartitioner()

    def quantizer(self) -> Any:
        return presets.int8(self.context, lambda node: True)

    def compile_config(self) -> EdgeCompileConfig:
        return get_xnnpack_edge_compile_config()

    def backend_passes(
        self, program: ExportedProgram, partitioner: Any, supplied: Sequence[Any]
    ) -> list[Any]:
        return [*get_transform_passes(), *supplied]

    def to_executorch(
        self, edge: EdgeProgramManager, config: ExecutorchBackendConfig
    ) -> ExecutorchProgramManager:
        with tied_weights.stored_once():
            return super().to_executorch(edge, config)

    def open_seams(self, seams: Seams) -> AbstractContextManager[None]:
        def around(transform: Callable[..., Any], manager: Any) -> Any:
            seams.run("edge", manager.exported_program)
            seams.run("stored", program := transform(manager))
            return program

        return patches.TRANSFORM.wrapped(around)

    def audit(self, auditor: Auditor) -> None:
        audit.show_passes(auditor)
