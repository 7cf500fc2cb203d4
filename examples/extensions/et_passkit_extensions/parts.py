"""One part of each kind."""

import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import executorch.extension.pybindings.portable_lib  # First, or XNNPACK takes slow kernels.
import executorch.kernels.quantized  # noqa: F401  Registers the runtime's quantize kernels.
import numpy as np
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.runtime import Runtime
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from et_passkit import Context, CostModel, Estimate, LoweredMethod, Metric, ProgramSimulator, Reader


def w5(context: Context, is_wanted: Callable[[Node], bool]) -> XNNPACKQuantizer:
    config = get_symmetric_quantization_config(is_per_channel=True, weight_qmin=-15, weight_qmax=15)
    return XNNPACKQuantizer().set_global(config).set_filter_function(is_wanted)


class FromFile(ProgramSimulator):
    """A board's would copy the file to the board, and each call's inputs after it."""

    description = "the ExecuTorch runtime, from a file"

    def load(self, method: LoweredMethod) -> Callable[[Sequence[Any]], Sequence[Any]]:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "model.pte")).write_bytes(method.serialise().buffer)
            self._program = Runtime.get().load_program(file)  # The method does not keep it alive.
            return self._program.load_method(method.name).execute


class Download(CostModel):
    def estimate(self, method: LoweredMethod) -> Estimate:
        return Estimate(len(zlib.compress(method.serialise().buffer)), "bytes to download")


class Csv(Reader):
    """For a model with one input. Rows that do not fill a last batch are left out."""

    suffixes = (".csv",)
    options = MappingProxyType({"header_rows": 0})

    def read(self, path: Path, program: ExportedProgram, **options: Any) -> Iterator[Any]:
        ((example,), _) = program.example_inputs
        for file in sorted(path.glob("*.[cC][sS][vV]")) if path.is_dir() else [path]:
            skipped = options["header_rows"]
            rows = np.loadtxt(file, delimiter=",", skiprows=skipped, ndmin=2, encoding="utf-8-sig")
            for batch in torch.from_numpy(rows).to(example.dtype).split(len(example)):
                if len(batch) == len(example):
                    yield (batch.reshape(example.shape),)


class MaxError(Metric):
    def measure(self, expected: Sequence[Any], actual: Sequence[Any]) -> float:
        pairs = zip(tree_leaves(expected), tree_leaves(actual), strict=True)
        return max(float((wanted - found).abs().max()) for wanted, found in pairs)
