"""The quantizers behind XNNPACK's presets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from et_passkit import Context
from et_passkit.builtin.xnnpack.toolchain.observers import (
    GROUP,
    LARGEST_CODE,
    LEAST_CODE,
    GroupObserver,
    RowObserver,
)
from et_passkit.engine import Program, arguments, operand, shape, value
from et_passkit.engine.ops import find

_DYNAMIC = get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
# Not called dynamic: torchao would search the whole graph, path by path, for its own operators.
_BY_ROW = QuantizationSpec(torch.int8, RowObserver, -128, 127, torch.per_channel_affine, ch_axis=0)
_EIGHT_BITS = _DYNAMIC.weight
_FOUR_BITS = replace(_EIGHT_BITS, quant_min=LEAST_CODE, quant_max=LARGEST_CODE)
_IN_GROUPS = replace(_FOUR_BITS, observer_or_fake_quant_ctr=GroupObserver)


def int8(context: Context, is_wanted: Callable[[Node], bool]) -> XNNPACKQuantizer:
    config = get_symmetric_quantization_config(is_per_channel=True)
    return XNNPACKQuantizer().set_global(config).set_filter_function(is_wanted)


class _Dynamic(XNNPACKQuantizer):
    """Stock's, with the scales that the kernels really take, and with embedding tables."""

    def __init__(self, context: Context, is_wanted: Callable[[Node], bool], bits: int) -> None:
        super().__init__()
        self.set_global(_DYNAMIC).set_filter_function(is_wanted)
        self._is_wanted, self._bits = is_wanted, bits

    def annotate(self, model: GraphModule) -> GraphModule:
        program, layers = Program(model), find(model.graph, {"linear"})
        ours = [layer for layer in layers if Q_ANNOTATION_KEY not in layer.meta]
        super().annotate(model)
        lookups = find(model.graph, {"embedding"})
        vocabularies = {shape(operand(lookup))[0] for lookup in lookups}
        for layer in ours:
            args = arguments(layer)
            specs = getattr(layer.meta.get(Q_ANNOTATION_KEY), "input_qspec_map", {})
            if specs.get(args["weight"]) and value(layer).dtype == torch.float32:
                is_head = layer is layers[-1] and shape(args["weight"])[0] in vocabularies
                specs[args["input"]] = _BY_ROW
                specs[args["weight"]] = _EIGHT_BITS if is_head else self._spec(args["weight"])
        for lookup in filter(self._is_wanted, lookups):
            if _is_learned(table := operand(lookup), program):
                annotation = QuantizationAnnotation({table: _EIGHT_BITS}, _annotated=True)
                lookup.meta.setdefault(Q_ANNOTATION_KEY, annotation)
        return model

    def _spec(self, weight: Node) -> QuantizationSpec:
        """XNNPACK packs 4 bits two inputs to a byte."""
        inputs = shape(weight)[-1]
        if self._bits == 8 or inputs % 2:
            return _EIGHT_BITS
        is_plain = len(shape(weight)) == 2 and weight.op == "get_attr"
        return _IN_GROUPS if is_plain and not inputs % GROUP else _FOUR_BITS


def _is_learned(table: Node, program: Program) -> bool:
    """A buffer may hold sines, which would suffer and save nothing."""
    is_stored = table.op == "get_attr" and program.is_constant(table)
    is_parameter = is_stored and isinstance(program.stored(table), torch.nn.Parameter)
    return is_parameter and value(table).dtype == torch.float32


dynamic_w8 = partial(_Dynamic, bits=8)
dynamic_w4 = partial(_Dynamic, bits=4)


class _SomeEmbeddings(EmbeddingQuantizer):
    def __init__(self, context: Context, is_wanted: Callable[[Node], bool]) -> None:
        super().__init__()
        self._is_wanted = is_wanted

    def annotate(self, model: GraphModule) -> GraphModule:
        for node in find(super().annotate(model).graph, {"embedding"}):
            if not self._is_wanted(node):
                node.meta.pop(Q_ANNOTATION_KEY, None)
        return model


embedding = _SomeEmbeddings
