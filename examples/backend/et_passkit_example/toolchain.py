"""Let `lower` find the partitioner, and `simulator` the NPU."""

from collections.abc import Sequence

import torch
from executorch.exir.lowered_backend_module import LoweredBackendModule

from et_passkit import DelegateSimulator, Toolchain
from et_passkit_example.partitioner import ExamplePartitioner
from et_passkit_example.simulator import simulate


class Example(Toolchain):
    def partitioner(self, quantized: bool) -> ExamplePartitioner:
        return ExamplePartitioner()


class Npu(DelegateSimulator):
    description = "the example's NumPy simulator"

    def run(
        self, delegate: LoweredBackendModule, inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        outputs = simulate(delegate.processed_bytes, *(tensor.numpy() for tensor in inputs))
        return [torch.tensor(output) for output in outputs]
