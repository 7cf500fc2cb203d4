"""The quantizers behind XNNPACK's presets."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from et_passkit import Context
from et_passkit.engine.ops import find


def _quantizer(
    context: Context, is_wanted: Callable[[Node], bool], **options: int
) -> XNNPACKQuantizer:
    config = get_symmetric_quantization_config(is_per_channel=True, **options)
    return XNNPACKQuantizer().set_global(config).set_filter_function(is_wanted)


int8 = _quantizer
dynamic_w8 = partial(_quantizer, is_dynamic=True)
dynamic_w4 = partial(dynamic_w8, weight_qmin=-8, weight_qmax=7)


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
