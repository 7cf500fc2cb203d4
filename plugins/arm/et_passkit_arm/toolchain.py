"""ExecuTorch's Ethos-U flow, and Vela's estimate of what it makes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from ethosu.vela import vela
from executorch.backends.arm.ethosu import EthosUBackend, EthosUCompileSpec, EthosUPartitioner
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit import Auditor, Context, Estimate, PasskitWarning, Seams, Toolchain
from et_passkit_arm import audit, presets, reference_model
from et_passkit_arm.board import memory_of
from et_passkit_arm.compile_specs import compile_spec_of, compiler_settings, run_vela
from et_passkit_arm.profile import profiling
from et_passkit_arm.seams import opened
from et_passkit_arm.tosa.estimator import Estimator
from et_passkit_arm.vela import estimate_of


class EthosU(Toolchain):
    simulator = "the TOSA reference model"
    always_estimates = survives_fork = True

    def session(self) -> AbstractContextManager[Any]:
        if self.context.partitioner is not None or not self.context.options:
            return nullcontext()
        return self.intercept(vela, "main", partial(run_vela, self.context))

    def partitioner(self, quantized: bool) -> EthosUPartitioner:
        spec = compile_spec_of(self.context)
        if self.context.options:  # Else the first pass that asks Vela would get the blame.
            compiler_settings(self, spec)
        if not quantized:
            warnings.warn(
                "Ethos-U runs only integer models, so this float model stays on the CPU. "
                "Quantize it to int8.",
                PasskitWarning,
                stacklevel=3,
            )
        return EthosUPartitioner(spec)

    def quantizer(self) -> Any:
        return presets.vendors_own(compile_spec_of(self.context))

    def mixed_quantizer(self, default: str, preset_of: Callable[[Node], str]) -> Any:
        return presets.MixedQuantizer(compile_spec_of(self.context), default, preset_of)

    def compile_config(self) -> EdgeCompileConfig:
        return EdgeCompileConfig(_check_ir_validity=False)

    def lower(
        self,
        program: ExportedProgram,
        passes: Sequence[Any],
        partitioners: Sequence[Any],
        **options: Any,
    ) -> EdgeProgramManager:
        graphs: dict[bytes, bytes] = {}

        def keep_graph(compile_: Callable[..., Any], graph: bytes, *args: Any) -> Any:
            compiled = compile_(graph, *args)
            graphs[getattr(compiled, "processed_bytes", compiled)] = graph  # Bare before 1.6.
            return compiled

        # The command stream cannot be simulated, and the backend drops the graph behind it.
        with self.intercept(EthosUBackend, "_compile_tosa_flatbuffer", keep_graph):
            edge = super().lower(program, passes, partitioners, **options)
        reference_model.remember_graphs(edge, graphs)
        return edge

    def estimate(
        self, lower: Callable[[], EdgeProgramManager]
    ) -> tuple[EdgeProgramManager, Estimate | None]:
        with profiling(self) as (summaries, costs):
            edge = lower()
        return edge, replace(estimate_of(edge, summaries), operators=costs) if summaries else None

    def prefers_less_memory(self) -> bool:
        return memory_of(self.context).is_scarce

    def to_executorch(
        self, edge: EdgeProgramManager, config: ExecutorchBackendConfig
    ) -> ExecutorchProgramManager:
        """Firmware reads the program from one array, and has Cortex-M kernels around the NPU."""
        spec = compile_spec_of(self.context)
        if isinstance(spec, EthosUCompileSpec) and "--cop-format=COP2" not in spec.compiler_flags:
            from executorch.backends.cortex_m.passes import ReplaceQuantNodesPass

            edge = edge.transform([ReplaceQuantNodesPass()])
        return edge.to_executorch(replace(config, extract_delegate_segments=False))

    def scratch_bytes(self, delegate: LoweredBackendModule) -> int:
        """From a block of the command stream: its name in 16 bytes, its length in 16, its data."""
        _, name, rest = delegate.processed_bytes.rpartition(b"scratch_size".ljust(16, b"\0"))
        return int.from_bytes(rest[16:20], "little") if name else 0

    def run(
        self, delegate: LoweredBackendModule, inputs: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        return reference_model.run(delegate, inputs)

    def cannot_run(self, delegate: LoweredBackendModule) -> str | None:
        return reference_model.cannot_run(delegate)

    def open_seams(self, seams: Seams) -> AbstractContextManager[None]:
        spec = compile_spec_of(self.context)
        if not isinstance(spec, EthosUCompileSpec):
            return opened(self, seams, spec, lambda: None)
        return opened(self, seams, spec, lambda: Estimator(self, spec).of_program)

    def audit(self, auditor: Auditor) -> None:
        audit.show_passes(auditor)


def with_estimator(kind: Callable[[Estimator], Any], context: Context) -> Any:
    """A pass that asks Vela about the context's chip."""
    return kind(Estimator(Toolchain(context), compile_spec_of(context)))
