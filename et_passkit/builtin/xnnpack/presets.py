"""The quantizers behind XNNPACK's presets."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from et_passkit import Context
from et_passkit.engine.ops import arguments, find, op_name, shape


def _quantizer(
    context: Context, is_wanted: Callable[[Node], bool], **options: int
) -> XNNPACKQuantizer:
    config = get_symmetric_quantization_config(is_per_channel=True, **options)
    return XNNPACKQuantizer().set_global(config).set_filter_function(is_wanted)


int8 = _quantizer
dynamic_w8 = partial(_quantizer, is_dynamic=True)


def dynamic_w4(context: Context, is_wanted: Callable[[Node], bool]) -> ComposableQuantizer:
    """XNNPACK packs 4 bits only for linear layers, two inputs to a byte. Other layers get 8."""

    def takes_eight(node: Node) -> bool:
        is_packed = op_name(node) == "linear" and shape(arguments(node)["weight"])[1] % 2 == 0
        return is_wanted(node) and not is_packed

    four = dynamic_w8(context, is_wanted, weight_qmin=-8, weight_qmax=7)
    return ComposableQuantizer([dynamic_w8(context, takes_eight), four])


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
