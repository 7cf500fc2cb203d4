"""The quantizers behind OpenVINO's presets. NNCF decides where the scales go."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from executorch.backends.openvino.quantizer import OpenVINOQuantizer, QuantizationMode
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import HistogramObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from et_passkit import Context
from et_passkit.engine import Convolution, Program, op_name, shape, users, value
from et_passkit_openvino.toolchain.groups import GROUP, GroupObserver

# With these, as in attention or a recurrent cell, NNCF is to quantize only the products.
_DELICATE = {"scaled_dot_product_attention", "softmax", "layer_norm", "rms_norm", "tanh"}
_PER_TENSOR = {
    "qscheme": torch.per_tensor_affine,
    "ch_axis": None,
    "observer_or_fake_quant_ctr": HistogramObserver.with_args(eps=1e-16),
}
_EIGHT_BITS = QuantizationSpec(
    torch.uint8, PerChannelMinMaxObserver, 0, 255, torch.per_channel_affine, ch_axis=0
)
_FOUR_BITS = replace(_EIGHT_BITS, quant_max=15, observer_or_fake_quant_ctr=GroupObserver)


class _Nncf(Quantizer):
    """ExecuTorch's quantizer on the wanted nodes, with each of its specs mended."""

    def __init__(self, context: Context, is_wanted: Callable[[Node], bool]) -> None:
        super().__init__()
        self._context, self._is_wanted = context, is_wanted

    @abstractmethod
    def _stock(self, program: Program) -> OpenVINOQuantizer: ...

    @abstractmethod
    def _mended(self, spec: Any, source: Node, readers: list[Node]) -> Any: ...

    def annotate(self, model: GraphModule) -> GraphModule:
        nodes, stock = list(model.graph.nodes), self._stock(Program(model))
        # It would refuse a graph that another preset has annotated.
        earlier = {n: n.meta.pop(Q_ANNOTATION_KEY) for n in nodes if Q_ANNOTATION_KEY in n.meta}
        ignored = [n.name for n in nodes if n.op == "call_function" and not self._is_wanted(n)]
        stock.set_ignored_scope(names=ignored, validate=False)
        stock.annotate(model)
        for node in nodes:
            if ours := node.meta.pop(Q_ANNOTATION_KEY, None):
                both = earlier.setdefault(node, QuantizationAnnotation())
                for source, spec in ours.input_qspec_map.items():
                    both.input_qspec_map.setdefault(source, self._mended(spec, source, [node]))
                if ours.output_qspec and not both.output_qspec:
                    both.output_qspec = self._mended(ours.output_qspec, node, users(node))
        for node, annotation in earlier.items():
            node.meta[Q_ANNOTATION_KEY] = annotation
        return model

    def validate(self, model: GraphModule) -> None:
        """NNCF checks nothing either."""


class Int8(_Nncf):
    def _stock(self, program: Program) -> OpenVINOQuantizer:
        modes, is_delicate = QuantizationMode, program.find(_DELICATE)
        return OpenVINOQuantizer(mode=modes.INT8_TRANSFORMER if is_delicate else modes.INT8_MIXED)

    def _mended(self, spec: Any, source: Node, readers: list[Node]) -> Any:
        if value(source).dtype != torch.float32:
            return None
        if not isinstance(spec, QuantizationSpec) or spec.ch_axis is None:
            return spec
        is_depthwise = all((conv := Convolution.at(n)) and conv.is_depthwise for n in readers)
        if spec.quant_min == 0:  # An activation. ExecuTorch looks for channels on axis 1 of any.
            return (
                spec if is_depthwise and len(shape(source)) == 4 else replace(spec, **_PER_TENSOR)
            )
        if len(shape(source)) < 2:  # A norm's gain or bias, which NNCF takes for a weight.
            return None
        if self._context.options.get("vnni") or is_depthwise or op_name(readers[0]) == "embedding":
            return spec
        # Without VNNI, two products of bytes are added in 16 bits: 2 * 255 * 64 fits.
        return replace(spec, quant_min=-64, quant_max=63)


class W8(_Nncf):
    """OpenVINO would store a convolution's weight in float again, so that is not rounded."""

    def _stock(self, program: Program) -> OpenVINOQuantizer:
        return OpenVINOQuantizer(mode=QuantizationMode.INT8WO_ASYM)

    def _mended(self, spec: Any, source: Node, readers: list[Node]) -> Any:
        return _EIGHT_BITS if op_name(readers[0]) in ("linear", "embedding") else None


class W4(W8):
    """NNCF leaves 8 bits to embedding tables and to the last layer."""

    def _stock(self, program: Program) -> OpenVINOQuantizer:
        return OpenVINOQuantizer(mode=QuantizationMode.INT4WO_ASYM, group_size=-1)

    def _mended(self, spec: Any, source: Node, readers: list[Node]) -> Any:
        if spec.quant_max == _FOUR_BITS.quant_max and op_name(readers[0]) == "linear":
            return _EIGHT_BITS if shape(source)[-1] % GROUP else _FOUR_BITS
        return super()._mended(spec, source, readers)
