"""ExecuTorch's Ethos-U flow, and Vela's estimate of what it makes."""

from __future__ import annotations

import csv
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner, backend
from executorch.backends.arm.quantizer import (
    EthosUQuantizer,
    TOSAQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import EdgeCompileConfig, EdgeProgramManager

from et_passkit import Estimate, PasskitError, PasskitWarning, Toolchain


class EthosU(Toolchain):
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

    def estimate(
        self, lower: Callable[[], EdgeProgramManager]
    ) -> tuple[EdgeProgramManager, Estimate | None]:
        summaries: list[dict[str, str]] = []
        vela_compile = backend.vela_compile

        # The backend has no way to hand out Vela's summary, and each delegate overwrites its file.
        def recording(*args: Any, **options: Any) -> Any:
            with tempfile.TemporaryDirectory() as folder:
                compiled = vela_compile(*args, **options | {"intermediate_path": folder})
                with next(Path(folder).rglob("*summary*.csv")).open() as file:
                    summaries.append(next(csv.DictReader(file)))
            return compiled

        with mock.patch.object(backend, "vela_compile", recording):
            edge = lower()
        if not summaries:
            return edge, None
        cycles = sum(float(summary["cycles_total"]) for summary in summaries)
        sram = max(float(summary["sram_memory_used"]) for summary in summaries)
        return edge, Estimate(int(cycles), "cycles", round(sram, 1))

    def _compile_spec(self) -> Any:
        if self.context.partitioner is not None:
            return self.context.partitioner.compile_spec
        if self.context.chip is None:
            raise PasskitError("Lowering for Arm needs a chip, as in 'arm:ethos-u55-128'.")
        return EthosUCompileSpec(self.context.chip)
