"""ExecuTorch's Ethos-U flow, and Vela's estimate of what it makes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import (
    EthosUQuantizer,
    TOSAQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from et_passkit import Auditor, Estimate, PasskitError, PasskitWarning, Toolchain
from et_passkit_arm import audit, reference_model
from et_passkit_arm.vela import Recording, estimate_of


class EthosU(Toolchain):
    simulator = "the TOSA reference model"

    def partitioner(self, quantized: bool) -> EthosUPartitioner:
        spec = self._compile_spec()
        if not quantized:
            warnings.warn(
                "Ethos-U runs only integer models, so this float model stays on the CPU. "
                "Quantize it to int8.",
                PasskitWarning,
                stacklevel=3,
            )
        return EthosUPartitioner(spec)

    def quantizer(self) -> TOSAQuantizer:
        spec = self._compile_spec()
        quantizer = (EthosUQuantizer if isinstance(spec, EthosUCompileSpec) else TOSAQuantizer)(
            spec
        )
        quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))
        return quantizer

    def compile_config(self) -> EdgeCompileConfig:
        return EdgeCompileConfig(_check_ir_validity=False)

    def lower(
        self,
        program: ExportedProgram,
        passes: Sequence[Any],
        partitioners: Sequence[Any],
        **options: Any,
    ) -> EdgeProgramManager:
        with Recording() as recording:
            watched = list(map(recording.watch, partitioners))
            edge = super().lower(program, passes, watched, **options)
            recording.finish(edge)
        return edge

    def estimate(
        self, lower: Callable[[], EdgeProgramManager]
    ) -> tuple[EdgeProgramManager, Estimate | None]:
        edge = lower()
        return edge, estimate_of(edge)

    def run(
        self, delegate: LoweredBackendModule, inputs: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        return reference_model.run(delegate, inputs)

    def cannot_run(self, delegate: LoweredBackendModule) -> str | None:
        return reference_model.cannot_run(delegate)

    def audit(self, auditor: Auditor) -> None:
        audit.show_passes(auditor)

    def _compile_spec(self) -> Any:
        if self.context.partitioner is not None:
            return self.context.partitioner.compile_spec
        if self.context.chip is None:
            raise PasskitError("Lowering for Arm needs a chip, as in 'arm:ethos-u55-128'.")
        return EthosUCompileSpec(self.context.chip)
