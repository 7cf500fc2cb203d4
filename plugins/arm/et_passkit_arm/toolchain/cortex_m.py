"""ExecuTorch's flow for a Cortex-M without an NPU, whose int8 kernels are CMSIS-NN's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from executorch.backends.arm.quantizer.arm_quantizer_utils import PatternQuantizer
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.library import cmsis_nn
from executorch.backends.cortex_m.passes import CortexMPassManager, ReplaceQuantNodesPass
from executorch.backends.cortex_m.passes.aten_to_cortex_m_pass import AtenToCortexMPass
from executorch.backends.cortex_m.passes.explicit_layout_pass import (
    ValidateCortexMExplicitLayoutPass,
)
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.backends.cortex_m.target_config import CortexMTargetConfig
from executorch.backends.transforms.channels_last_layout import LAYOUT_PERMUTE_COPY
from executorch.backends.transforms.replace_scalar_with_tensor import ReplaceScalarWithTensorArgPass
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from executorch.exir.pass_base import ExportPass, PassResult
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from et_passkit import BuildNeeds, Firmware, LoweredMethod, PyTorchSimulator, Toolchain
from et_passkit.engine import Program, value
from et_passkit_arm import patches
from et_passkit_arm.firmware import needs
from et_passkit_arm.planning import cores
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


class _StatefulQuantizer(CortexMQuantizer):
    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """The backend gives each reader of a buffer its own, so that none would see a write."""
        given = Program(model)
        reads = model.graph.find_nodes(op="get_attr")
        state = {n.target: attrgetter(n.target)(model) for n in reads if n.target in given.mutated}
        model = super().transform_for_annotation(model)
        for name, tensor in state.items():
            reads = model.graph.find_nodes(op="get_attr")
            twins = [node for node in reads if attrgetter(node.target)(model) is tensor]
            _register_buffer(model, name, tensor)
            first, *others = sorted(twins)
            first.target = name
            for twin in others:
                twin.replace_all_uses_with(first)
                model.graph.erase_node(twin)
        model.recompile()
        return model


def _register_buffer(module: nn.Module, name: str, tensor: Tensor) -> None:
    *path, last = name.split(".")
    for step in path:
        if not hasattr(module, step):
            module.add_module(step, nn.Module())
        module = getattr(module, step)
    module.register_buffer(last, tensor)


class _PlainFloatPermutes(ExportPass):
    """The backend moves its layout copies in among float operators, and then refuses them there."""

    def call(self, module: GraphModule) -> PassResult:
        copies = module.graph.find_nodes(op="call_function", target=LAYOUT_PERMUTE_COPY)
        floats = [node for node in copies if value(node).dtype != torch.int8]
        for node in floats:
            node.target = patches.OPERATORS.load().edge.aten.permute_copy.default
        return PassResult(module, bool(floats))


def _mended_passes() -> list[type]:
    passes = list(CortexMPassManager.explicit_layout_pass_list)
    # These trace the graph again. Between the folding of q/dq and the choice of kernels, a layer
    # then gives the int32 of its bias, which no matrix product takes beside an int8.
    passes.insert(0, passes.pop(passes.index(ReplaceScalarWithTensorArgPass)))
    passes.remove(ReplaceQuantNodesPass)
    passes.insert(passes.index(AtenToCortexMPass) + 1, ReplaceQuantNodesPass)
    passes.insert(passes.index(ValidateCortexMExplicitLayoutPass), _PlainFloatPermutes)
    return passes


class CortexM(Toolchain):
    """With the backend's explicit layout, so that inputs and outputs keep their dim order."""

    def quantizer(self) -> CortexMQuantizer:
        return _StatefulQuantizer(use_explicit_layout=True)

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
        if not Program(program).is_quantized:  # It has only integer kernels.
            return edge
        return edge.transform(CortexMPassManager(passes=_mended_passes(), target_config=core))

    def to_executorch(
        self, edge: EdgeProgramManager, config: ExecutorchBackendConfig
    ) -> ExecutorchProgramManager:
        return edge.to_executorch(replace(config, extract_delegate_segments=False))

    def build_needs(self, kernels: Sequence[str]) -> BuildNeeds:
        return needs.of_kernels(kernels, cores.isa_of(self.context))

    def firmware_files(self, name: str, firmware: Firmware) -> dict[str, str]:
        return needs.build_files(cores.core_of(self.context), cores.isa_of(self.context))
