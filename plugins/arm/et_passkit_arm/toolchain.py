"""ExecuTorch's Ethos-U flow, and Vela's estimate of what it makes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from executorch.backends.arm.ethosu import EthosUBackend, EthosUCompileSpec, EthosUPartitioner
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit import Auditor, Context, Estimate, PasskitError, PasskitWarning, Seams, Toolchain
from et_passkit_arm import audit, presets, reference_model
from et_passkit_arm.profile import profiling
from et_passkit_arm.seams import opened
from et_passkit_arm.tosa.estimator import Estimator
from et_passkit_arm.vela import Recording, estimate_of

_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


class EthosU(Toolchain):
    simulator = "the TOSA reference model"

    def partitioner(self, quantized: bool) -> EthosUPartitioner:
        spec = compile_spec_of(self.context)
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

        if recording := _recording.get():
            partitioners = list(map(recording.watch, partitioners))
        # The command stream cannot be simulated, and the backend drops the graph behind it.
        with self.intercept(EthosUBackend, "_compile_tosa_flatbuffer", keep_graph):
            edge = super().lower(program, passes, partitioners, **options)
        reference_model.remember_graphs(edge, graphs)
        if recording:
            recording.finish(edge)
        return edge

    def estimate(
        self, lower: Callable[[], EdgeProgramManager]
    ) -> tuple[EdgeProgramManager, Estimate | None]:
        with Recording() as recording, profiling(self) as profile:
            token = _recording.set(recording)
            try:
                edge = lower()
            finally:
                _recording.reset(token)
        if not recording.summaries:
            return edge, None
        return edge, replace(estimate_of(edge, recording.summaries), operators=profile)

    def run(
        self, delegate: LoweredBackendModule, inputs: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        return reference_model.run(delegate, inputs)

    def cannot_run(self, delegate: LoweredBackendModule) -> str | None:
        return reference_model.cannot_run(delegate)

    def open_seams(self, seams: Seams) -> AbstractContextManager[None]:
        spec = compile_spec_of(self.context)
        cost = Estimator(self, spec).of_program if isinstance(spec, EthosUCompileSpec) else None
        return opened(self, seams, spec, cost)

    def audit(self, auditor: Auditor) -> None:
        audit.show_passes(auditor)


def compile_spec_of(context: Context) -> Any:
    if context.partitioner is not None:
        return context.partitioner.compile_spec
    if context.chip is None:
        raise PasskitError("Lowering for Arm needs a chip, as in 'arm:ethos-u55-128'.")
    return EthosUCompileSpec(context.chip)


def with_estimator(kind: Callable[[Estimator], Any], context: Context) -> Any:
    """A pass that asks Vela about the context's chip."""
    return kind(Estimator(Toolchain(context), compile_spec_of(context)))
