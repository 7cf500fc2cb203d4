"""XNNPACK's stock partitioner and quantizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from executorch.backends.xnnpack._passes import XNNPACKPassManager
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.configs import (
    get_transform_passes,
    get_xnnpack_edge_compile_config,
)
from executorch.exir import EdgeCompileConfig
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit.builtin import xnnpack_audit, xnnpack_presets
from et_passkit.toolchain import Auditor, Seams, Toolchain


class Xnnpack(Toolchain):
    def partitioner(self, quantized: bool) -> XnnpackPartitioner:
        return XnnpackPartitioner()

    def quantizer(self) -> Any:
        return xnnpack_presets.quantizer("int8")

    def mixed_quantizer(self, default: str, preset_of: Callable[[Node], str]) -> Any:
        return xnnpack_presets.mixed_quantizer(preset_of)

    def compile_config(self) -> EdgeCompileConfig:
        return get_xnnpack_edge_compile_config()

    def backend_passes(
        self, program: ExportedProgram, partitioner: Any, supplied: Sequence[Any]
    ) -> list[Any]:
        return [*get_transform_passes(), *supplied]

    def open_seams(self, seams: Seams) -> AbstractContextManager[None]:
        def at_start(transform: Callable[..., Any], manager: XNNPACKPassManager) -> Any:
            seams.run("edge", manager.exported_program)
            return transform(manager)

        return self.intercept(XNNPACKPassManager, "transform", at_start)

    def audit(self, auditor: Auditor) -> None:
        xnnpack_audit.show_passes(auditor)
