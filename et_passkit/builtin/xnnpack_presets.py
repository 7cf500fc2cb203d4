"""The quantizers behind XNNPACK's presets."""

from __future__ import annotations

from collections.abc import Callable

from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from et_passkit.engine.ops import find

_OPTIONS: dict[str, dict[str, int]] = {
    "int8": {},
    "dynamic-w8": {"is_dynamic": True},
    "dynamic-w4": {"is_dynamic": True, "weight_qmin": -8, "weight_qmax": 7},
}


def quantizer(preset: str) -> XNNPACKQuantizer:
    config = get_symmetric_quantization_config(is_per_channel=True, **_OPTIONS[preset])
    return XNNPACKQuantizer().set_global(config)


def mixed_quantizer(preset_of: Callable[[Node], str]) -> ComposableQuantizer:
    def has(preset: str) -> Callable[[Node], bool]:
        return lambda node: preset_of(node) == preset

    parts = [quantizer(preset).set_filter_function(has(preset)) for preset in _OPTIONS]
    return ComposableQuantizer([_SomeEmbeddings(has("embedding")), *parts])


class _SomeEmbeddings(EmbeddingQuantizer):
    def __init__(self, is_wanted: Callable[[Node], bool]) -> None:
        super().__init__()
        self._is_wanted = is_wanted

    def annotate(self, model: GraphModule) -> GraphModule:
        for node in find(super().annotate(model).graph, {"embedding"}):
            if not self._is_wanted(node):
                node.meta.pop(Q_ANNOTATION_KEY, None)
        return model
