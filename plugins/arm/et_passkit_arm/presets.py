"""The quantizers behind Arm's presets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.quantizer import EthosUQuantizer, TOSAQuantizer, arm_quantizer
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver

_NARROWEST_FIRST = ("a8w4", "int8", "a16w8", "float")
# The backend's 2**-12 gives every tensor a range of at least ±8. Much less than this, and the ratio
# of two scales no longer fits a RESCALE.
_SMALLEST_SCALE = 2**-24


def quantizer(spec: Any, preset: str) -> TOSAQuantizer:
    kind = EthosUQuantizer if isinstance(spec, EthosUCompileSpec) else TOSAQuantizer
    return kind(spec).set_global(_config(preset))


def mixed_quantizer(spec: Any, default: str, preset_of: Callable[[Node], str]) -> TOSAQuantizer:
    mixed = quantizer(spec, default)
    for preset in _NARROWEST_FIRST:
        if preset != default:
            mixed.set_node_finder(_config(preset), _Finder(preset, preset_of))
    return mixed


def _config(preset: str) -> Any:
    if preset == "float":
        return None
    if preset != "a16w8":
        limit = 7 if preset == "a8w4" else 127
        return arm_quantizer.get_symmetric_quantization_config(
            is_per_channel=True, weight_qmin=-limit, weight_qmax=limit
        )
    # A histogram would clip the outliers, which a transformer needs and 16 bits can hold.
    config = arm_quantizer.get_symmetric_a16w8_quantization_config(is_per_channel=True)
    observer = MinMaxObserver.with_args(eps=_SMALLEST_SCALE)
    activation = replace(config.input_activation, observer_or_fake_quant_ctr=observer)
    return replace(config, input_activation=activation, output_activation=activation)


class _Finder:
    """Gives the backend's quantizer the nodes of one preset."""

    def __init__(self, preset: str, preset_of: Callable[[Node], str]) -> None:
        self._preset, self._preset_of = preset, preset_of

    def find_nodes(self, model: GraphModule) -> Iterator[Node]:
        return (node for node in model.graph.nodes if self._at(node) == self._preset)

    def _at(self, node: Node) -> str:
        """An input or the output is as wide as the widest layer that it touches."""
        if node.op not in ("placeholder", "output"):
            return self._preset_of(node)
        touched = map(self._preset_of, [*node.users, *node.all_input_nodes])
        return max(touched, key=_NARROWEST_FIRST.index, default="")
