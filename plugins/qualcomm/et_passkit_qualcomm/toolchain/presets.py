"""The quantizers behind Qualcomm's presets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from executorch.backends.qualcomm.quantizer.quantizer import ModuleQConfig, QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver

from et_passkit.engine import arguments, op_name

# The backend's moving average stays near the first batch's range, and clips what later ones hold.
_USUAL: dict[str, Any] = {"is_conv_per_channel": True, "act_observer": MinMaxObserver}
INT8 = {"quant_dtype": QuantDtype.use_8a8w, **_USUAL}
_LEFT_IN_FLOAT = "et_passkit_qualcomm.float"  # In the custom meta, which an export keeps.
_DTYPES = {
    "a16w8": "use_16a8w",
    "a16w8e8": "use_16a8w",
    "a16w4": "use_16a4w",
    "a8w4": "use_8a4w",
    "w8": "use_fp16a8w",
}


class MixedQuantizer(QnnQuantizer):
    def __init__(self, soc: QcomChipset, preset_of: Callable[[Node], str]) -> None:
        super().__init__(soc_model=soc)
        self._preset_of = preset_of

    def annotate(self, model: GraphModule) -> GraphModule:
        kinds = {
            node: (self._preset_of(node), _has_stored_weight(node)) for node in model.graph.nodes
        }
        floats = [node for node, (preset, _) in kinds.items() if preset == "float"]
        # Under w8 the backend crashes on a layer norm, and on the bias of a convolution.
        halves = [
            n for n, (preset, _) in kinds.items() if preset == "w8" and op_name(n) != "linear"
        ]
        self.add_discard_nodes([node.name for node in (*floats, *halves)])
        for node in floats:
            node.meta["custom"] = node.meta.get("custom", {}) | {_LEFT_IN_FLOAT: True}
        self.set_submodule_qconfig_list(
            [
                (lambda node, kind=kind: kinds.get(node) == kind, _config(*kind))
                for kind in sorted(set(kinds.values()))
                if kind[0] != "float"
            ]
        )
        return super().annotate(model)


def is_float_among_quantized(node: Node) -> bool:
    """HTP refuses such an operator, so it must not be kept from being decomposed for the CPU."""
    neighbours = map(op_name, [*node.all_input_nodes, *node.users])
    is_float = _LEFT_IN_FLOAT in node.meta.get("custom", {})
    return is_float and not {"quantize", "dequantize"}.isdisjoint(neighbours)


def _has_stored_weight(node: Node) -> bool:
    """The backend crashes on scales for each channel of a linear layer's computed weight."""
    return op_name(node) == "linear" and op_name(arguments(node)["weight"]) == "get_attr"


def _config(preset: str, has_stored_weight: bool) -> ModuleQConfig:
    if preset == "int8":
        return ModuleQConfig(**INT8)
    return ModuleQConfig(
        QuantDtype[_DTYPES[preset]],
        is_linear_per_channel=has_stored_weight,
        is_embedding_per_channel=preset == "a16w8e8",
        **_USUAL,
    )
