"""ExecuTorch's flow for Samsung's ENN. Importing this needs the native module."""

from __future__ import annotations

from typing import Any

from executorch.backends.samsung.partition.enn_partitioner import EnnPartitioner
from executorch.backends.samsung.quantizer.quantizer import EnnQuantizer, Precision
from executorch.backends.samsung.serialization.compile_options import (
    gen_samsung_backend_compile_spec,
)
from executorch.backends.samsung.utils import export_utils
from executorch.exir import EdgeCompileConfig
from torch.export import ExportedProgram

from et_passkit import PasskitError, Toolchain


class Enn(Toolchain):
    def partitioner(self, quantized: bool) -> EnnPartitioner:
        if self.context.chip is None:
            raise PasskitError("Lowering for Samsung needs a chip, as in 'samsung:e9955'.")
        return EnnPartitioner([gen_samsung_backend_compile_spec(self.context.chip)])

    def quantizer(self) -> EnnQuantizer:
        quantizer = EnnQuantizer()
        quantizer.setup_quant_params(Precision.A8W8, is_per_channel=True)
        return quantizer

    def compile_config(self) -> EdgeCompileConfig:
        return export_utils.get_edge_compile_config()

    def prepare(self, program: ExportedProgram, partitioner: Any) -> ExportedProgram:
        if manager := getattr(export_utils, "EnnPassManager", None):  # New in ExecuTorch 1.6.
            return manager().transform_for_export_pass(program)
        return program
