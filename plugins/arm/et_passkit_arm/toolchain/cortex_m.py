"""ExecuTorch's flow for a Cortex-M without an NPU, whose int8 kernels are CMSIS-NN's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.passes import CortexMPassManager
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.backends.cortex_m.target_config import CortexMTargetConfig
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from torch.export import ExportedProgram

from et_passkit import PyTorchSimulator, Toolchain
from et_passkit.engine import Program


class ReferenceKernels(PyTorchSimulator):
    description = "the Cortex-M backend's reference kernels in PyTorch"


class CortexM(Toolchain):
    """With the backend's explicit layout, so that inputs and outputs keep their dim order."""

    def quantizer(self) -> CortexMQuantizer:
        return CortexMQuantizer(use_explicit_layout=True)

    def compile_config(self) -> EdgeCompileConfig:
        return cortex_m_edge_compile_config()

    def lower(
        self,
        program: ExportedProgram,
        passes: Sequence[Any],
        partitioners: Sequence[Any],
        **options: Any,
    ) -> EdgeProgramManager:
        core = CortexMTargetConfig.from_target_string(self.context.chip)
        edge = super().lower(program, passes, partitioners, **options)
        if not Program(program).is_quantized:  # It has only integer kernels.
            return edge
        return edge.transform(CortexMPassManager(target_config=core, use_explicit_layout=True))

    def to_executorch(
        self, edge: EdgeProgramManager, config: ExecutorchBackendConfig
    ) -> ExecutorchProgramManager:
        return edge.to_executorch(replace(config, extract_delegate_segments=False))
