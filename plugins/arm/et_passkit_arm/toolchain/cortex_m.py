"""ExecuTorch's flow for a Cortex-M without an NPU, whose int8 kernels are CMSIS-NN's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from executorch.backends.arm.quantizer.arm_quantizer_utils import PatternQuantizer
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.library import cmsis_nn
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.backends.cortex_m.target_config import CortexMTargetConfig
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit import BuildNeeds, Firmware, LoweredMethod, PyTorchSimulator, Toolchain
from et_passkit.engine import Program
from et_passkit_arm import patches
from et_passkit_arm.firmware import needs
from et_passkit_arm.planning import cores
from et_passkit_arm.toolchain.cortex_m_mends import (
    DecomposeLeftovers,
    StatefulQuantizer,
    with_kernels,
)
from et_passkit_arm.toolchain.presets import Finder


class ReferenceKernels(PyTorchSimulator):
    description = "the Cortex-M backend's reference kernels in PyTorch"

    def load(self, method: LoweredMethod) -> Callable[[Sequence[Any]], list[Any]]:
        run = super().load(method)

        def call(inputs: Sequence[Any]) -> list[Any]:
            with patches.CONV2D.wrapped(_exactly), patches.CONV_TRANSPOSE2D.wrapped(_exactly):
                return run(inputs)

        return call


def _exactly(convolve: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Doubles hold every sum that the kernel's 32 bits can."""
    doubles = (item.double() if isinstance(item, Tensor) else item for item in args)
    return convolve(x.double(), *doubles, **kwargs).to(x.dtype)


class CortexM(Toolchain):
    """With the backend's explicit layout, so that inputs and outputs keep their dim order."""

    def quantizer(self) -> CortexMQuantizer:
        return StatefulQuantizer(use_explicit_layout=True)

    def mixed_quantizer(self, default: str, preset_of: Callable[[Node], str]) -> CortexMQuantizer:
        """Its only other preset is float. The first of its parts to claim a node decides."""
        quantizer, floats = self.quantizer(), Finder(lambda node: preset_of(node) == "float")
        matcher = quantizer.quantizers[0].pattern_matcher
        quantizer.quantizers.insert(0, PatternQuantizer(None, floats, matcher))
        return quantizer

    def compile_config(self) -> EdgeCompileConfig:
        return cortex_m_edge_compile_config()

    def lower(
        self,
        program: ExportedProgram,
        passes: Sequence[Any],
        partitioners: Sequence[Any],
        **options: Any,
    ) -> EdgeProgramManager:
        isa = getattr(cmsis_nn.Backend, cores.isa_of(self.context).upper())
        core = replace(CortexMTargetConfig.from_target_string(self.context.chip), isa=isa)
        edge = super().lower(program, passes, partitioners, **options)
        if Program(program).is_quantized:  # It has only integer kernels.
            edge = with_kernels(edge, core)
        return edge.transform([DecomposeLeftovers()])

    def to_executorch(
        self, edge: EdgeProgramManager, config: ExecutorchBackendConfig
    ) -> ExecutorchProgramManager:
        return edge.to_executorch(replace(config, extract_delegate_segments=False))

    def build_needs(self, kernels: Sequence[str]) -> BuildNeeds:
        return needs.of_kernels(kernels, cores.isa_of(self.context))

    def firmware_files(self, name: str, firmware: Firmware) -> dict[str, str]:
        return needs.build_files(cores.core_of(self.context), cores.isa_of(self.context))
