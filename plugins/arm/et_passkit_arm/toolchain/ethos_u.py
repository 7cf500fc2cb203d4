"""ExecuTorch's Ethos-U flow."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from executorch.backends.arm.ethosu import EthosUPartitioner
from executorch.exir import (
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from et_passkit import PasskitError, PasskitWarning
from et_passkit_arm import patches
from et_passkit_arm.compile_specs import compile_spec_of, compiler_settings, run_vela
from et_passkit_arm.passes.tosa.estimator import Estimator
from et_passkit_arm.planning.board import is_for_linux, require_consistent
from et_passkit_arm.toolchain.tosa import Tosa


class EthosU(Tosa):
    def compile_spec(self) -> Any:
        return compile_spec_of(self.context)

    def new_cost(self) -> Callable[[ExportedProgram], float]:
        return Estimator(self.context).of_program

    def session(self) -> AbstractContextManager[Any]:
        require_consistent(self.context)  # No plan has looked at a partitioner's flags.
        return patches.VELA_MAIN.wrapped(partial(run_vela, self.context))

    def partitioner(self, quantized: bool) -> EthosUPartitioner:
        spec = self.compile_spec()
        if self.context.options:  # Else the first pass that asks Vela would get the blame.
            compiler_settings(spec)
        if not quantized:
            warnings.warn(
                "Ethos-U runs only integer models, so this float model stays on the CPU. "
                "Quantize it to int8.",
                PasskitWarning,
                stacklevel=3,
            )
        return EthosUPartitioner(spec)

    def to_executorch(
        self, edge: EdgeProgramManager, config: ExecutorchBackendConfig
    ) -> ExecutorchProgramManager:
        """Firmware reads the program from one array, and has Cortex-M kernels around the NPU."""
        if not is_for_linux(self.compile_spec().compiler_flags):
            from executorch.backends.cortex_m.passes import ReplaceQuantNodesPass

            edge = edge.transform([ReplaceQuantNodesPass()])
        return edge.to_executorch(replace(config, extract_delegate_segments=False))

    def scratch_bytes(self, delegate: LoweredBackendModule) -> int:
        """From a block of the command stream: its name in 16 bytes, its length in 16, its data."""
        if delegate.backend_id != "EthosUBackend":
            return 0
        _, name, rest = delegate.processed_bytes.rpartition(b"scratch_size".ljust(16, b"\0"))
        if not name or int.from_bytes(rest[:4], "little") != 4:
            raise PasskitError(
                "The Ethos-U delegate has no block scratch_size of 4 bytes, so its scratch is not "
                "known. Install the version of ExecuTorch that et-passkit-arm asks for."
            )
        return int.from_bytes(rest[16:20], "little")
