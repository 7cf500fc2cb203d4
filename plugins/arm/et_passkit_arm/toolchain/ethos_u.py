"""ExecuTorch's Ethos-U flow."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from executorch.backends.arm.ethosu import EthosUPartitioner
from executorch.exir import (
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from et_passkit import BuildNeeds, Firmware, PasskitError, PasskitWarning
from et_passkit_arm import patches
from et_passkit_arm.compile_specs import (
    compile_spec_of,
    compiler_settings,
    fast_scratch_bytes,
    run_vela,
)
from et_passkit_arm.firmware import needs
from et_passkit_arm.passes.tosa.estimator import Estimator
from et_passkit_arm.planning.board import is_for_linux, require_consistent, settings_of
from et_passkit_arm.planning.vela_config import SECTIONS
from et_passkit_arm.toolchain.tosa import Tosa


class EthosU(Tosa):
    _fast_scratch = 0  # The most that a delegate of this session needs. It is not in the .pte.

    def compile_spec(self) -> Any:
        return compile_spec_of(self.context)

    def new_cost(self) -> Callable[[ExportedProgram], float]:
        return Estimator(self.context).of_program

    def session(self) -> AbstractContextManager[Any]:
        require_consistent(self.context)  # No plan has looked at a partitioner's flags.

        def compile_(main: Callable[..., Any], arguments: Sequence[str]) -> Any:
            def then_read(words: Sequence[str]) -> Any:
                if not (status := main(words)):
                    self._fast_scratch = max(self._fast_scratch, fast_scratch_bytes(words))
                return status

            return run_vela(self.context, then_read, arguments)

        return patches.VELA_MAIN.wrapped(compile_)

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

    def scratch_bytes(self, delegate: LoweredBackendModule) -> int | None:
        """From a block of the command stream: its name in 16 bytes, its length in 16, its data."""
        if delegate.backend_id != "EthosUBackend":
            return None
        _, name, rest = delegate.processed_bytes.rpartition(b"scratch_size".ljust(16, b"\0"))
        if not name or int.from_bytes(rest[:4], "little") != 4:
            raise PasskitError(
                "The Ethos-U delegate has no block scratch_size of 4 bytes, so its scratch is not "
                "known. Install the version of ExecuTorch that et-passkit-arm asks for."
            )
        return int.from_bytes(rest[16:20], "little")

    def build_needs(self, kernels: Sequence[str]) -> BuildNeeds:
        settings = settings_of(self.context)
        names = {key.upper(): settings[key] for key in SECTIONS}
        return BuildNeeds({**names, "FAST_SCRATCH_BYTES": self._fast_scratch})

    def firmware_files(self, name: str, firmware: Firmware) -> dict[str, str]:
        return needs.ethos_u_files(name) if firmware.backends else needs.build_files("55", "mve")
