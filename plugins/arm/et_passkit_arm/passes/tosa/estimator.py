"""Ask Vela for the cycles of a whole delegate, or of one layer alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tosa_serializer as tosa
from ethosu import regor
from executorch.backends.arm.tosa.backend import TOSABackend
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from torch.export import ExportedProgram

from et_passkit import Context, PasskitError
from et_passkit.engine import Program
from et_passkit_arm import patches
from et_passkit_arm.compile_specs import compile_spec_of, compiler_settings
from et_passkit_arm.passes.tosa.layer import Layer
from et_passkit_arm.planning.board import memory_of


class Estimator:
    """Vela with a board's flags. It writes no files and prints nothing."""

    def __init__(self, context: Context) -> None:
        self._spec, self._is_scarce = compile_spec_of(context), memory_of(context).is_scarce
        self._layers: dict[Any, float] = {}
        self._settings: Sequence[str] = ()
        self._most_scratch = (
            getattr(self._spec, "max_scratch_size", None) or math.inf
        )  # New in 1.6.

    @property
    def chains_elementwise(self) -> bool:
        """Whether an elementwise operator straight after a convolution is nearly free."""
        return not self._spec.tosa_spec.is_U55_subset

    def of_program(self, program: ExportedProgram) -> float:
        """For a program that the backend's passes are done with.

        Where Vela optimises for size, none may need more scratch than the first.
        """
        if len(Program(program).modules()) > 1:
            raise PasskitError("its branches are not lowered yet")

        specs = TOSAPartitioner(TosaCompileSpec(self._spec.tosa_spec)).delegation_spec.compile_specs

        def as_it_is(_: Callable[..., Any], manager: Any, **given: Any) -> Any:
            return given["graph_module"]

        with patches.BACKEND_PASSES.wrapped(as_it_is):
            graph = TOSABackend.preprocess(program, specs)
        compiled = self._compile(graph.processed_bytes)
        fits = compiled.scratch.size <= self._most_scratch and not compiled.perf_report.cpuOps
        if self._is_scarce and self._most_scratch == math.inf:
            self._most_scratch = compiled.scratch.size
        return compiled.perf_report.totalCycles if fits else math.inf

    def of_layer(self, layer: Layer) -> float:
        """Layers of one shape count as the first of them, though weights compress differently."""
        key = layer.image, layer.weight.shape, layer.stride, layer.pad, layer.dilation
        if key not in self._layers:
            try:
                self._layers[key] = self._compile(_serialised(layer)).perf_report.totalCycles
            except RuntimeError:
                self._layers[key] = math.inf
        return self._layers[key]

    def _compile(self, graph: bytes) -> Any:
        self._settings = self._settings or compiler_settings(self._spec)
        chip, system, options = self._settings
        return regor.compile(chip, graph, "TOSA", system, options=options, verbose=False)


def _serialised(layer: Layer) -> bytes:
    """The layer as a TOSA graph. Zero points and scales do not change its cycles."""
    graph = tosa.TosaSerializer("", targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)
    block, channels = graph.currRegion.currBasicBlock, len(layer.weight)
    int8, int32 = tosa.DType.INT8, tosa.DType.INT32

    def constant(values: Any, dtype: Any) -> str:
        return graph.addConst(list(np.shape(values)), dtype, values).name

    def add(
        name: str, operands: list[str], sizes: Any, dtype: Any, kind: str, **fields: Any
    ) -> str:
        attribute = tosa.TosaSerializerAttribute()
        getattr(attribute, f"{kind}Attribute")(**fields)
        block.addTensor(name, list(sizes), dtype)
        graph.addOperator(getattr(tosa.Op, name), operands, [name], attribute)
        return name

    graph.addInputTensor(tosa.TosaSerializerTensor("image", list(layer.read), int8, data=None))
    zero, (stride, pad, dilation) = constant(np.zeros(1, np.int8), int8), layer.settings
    weight, bias = (x.contiguous().numpy() for x in (layer.stored_weight, layer.bias))
    sums = add(
        layer.operator,
        ["image", constant(weight, int8), constant(bias, int32), zero, zero],
        *(layer.result, int32, "DepthwiseConv2d" if layer.is_depthwise else "Conv2d"),
        pad=pad,
        stride=stride,
        dilation=dilation,
        local_bound=False,
        acc_type=int32,
    )
    multipliers = constant(np.full(channels, 2**30, np.int32), int32)
    shifts = constant(np.full(channels, 40, np.int8), int8)
    result = add(
        "RESCALE",
        [sums, multipliers, shifts, constant(np.zeros(1, np.int32), int32), zero],
        *(layer.result, int8, "Rescale"),
        scale32=True,
        rounding_mode=tosa.RoundingMode.SINGLE_ROUND,
        per_channel=True,
        input_unsigned=False,
        output_unsigned=False,
    )
    graph.addOutputTensor(block.tensors[result])
    return graph.serialize()
