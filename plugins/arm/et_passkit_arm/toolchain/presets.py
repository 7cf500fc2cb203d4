"""The quantizers behind Arm's presets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.quantizer import (
    EthosUQuantizer,
    TOSAQuantizer,
    VgfQuantizer,
    arm_quantizer,
)
from executorch.backends.arm.vgf import VgfCompileSpec
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver

from et_passkit.engine import op_name, readers

_NARROWEST_FIRST = ("a8w4", "int8", "a16w8", "float")
# The backend's 2**-12 gives every tensor a range of at least ±8. Much less than this, and the ratio
# of two scales no longer fits a RESCALE.
_SMALLEST_SCALE = 2**-24


def vendors_own(spec: Any) -> TOSAQuantizer:
    kinds = {EthosUCompileSpec: EthosUQuantizer, VgfCompileSpec: VgfQuantizer}
    return kinds.get(type(spec), TOSAQuantizer)(spec).set_global(_config("int8"))


class MixedQuantizer(TOSAQuantizer):
    def __init__(self, spec: Any, default: str, preset_of: Callable[[Node], str]) -> None:
        super().__init__(spec)
        self._is_widening = partial(_is_widening, preset_of)
        self._is_wide = partial(_has, "a16w8", preset_of)
        self.set_global(_config(default))
        for preset in _NARROWEST_FIRST:
            if preset != default:
                self.set_node_finder(_config(preset), Finder(partial(_has, preset, preset_of)))
        # A layer's accumulator can be rescaled to 16 bits as cheaply as to 8.
        widening = replace(_config("int8"), output_activation=_config("a16w8").output_activation)
        self.set_node_finder(widening, Finder(self._is_widening))

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """The backend gives a layer's result the dtype of its input, until a sum restates it."""
        for layer in list(filter(self._is_widening, model.graph.nodes)):
            if any(op_name(reader) not in ("add", "sub", "mul") for reader in readers(layer)):
                _add_zero(layer, readers(layer)[0], [*layer.users])
        # A cat has the scale of its parts. An output that was made wide is to keep them apart.
        for cat in filter(self._is_wide_output, list(model.graph.nodes)):
            for part in (part for part in cat.all_input_nodes if not self._is_wide(part)):
                _add_zero(part, cat, [cat])
        model.recompile()
        return super().transform_for_annotation(model)

    def _is_wide_output(self, node: Node) -> bool:
        is_join = op_name(node) in ("cat", "stack") and self._is_wide(node)
        return is_join and any(reader.op == "output" for reader in readers(node))


def _add_zero(source: Node, owner: Node, users: list[Node]) -> None:
    """For some users of a value. The sum belongs to the layer of ``owner``, and so is wide."""
    with source.graph.inserting_before(min(users)):
        total = source.graph.call_function(torch.ops.aten.add.Tensor, (source, 0.0))
    kept = ("stack_trace", "nn_module_stack", "custom")
    total.meta = {key: owner.meta[key] for key in kept if key in owner.meta}
    total.meta["val"] = source.meta["val"]
    for user in users:
        user.replace_input_with(source, total)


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


class Finder:
    """What the backend's quantizer asks for the nodes of one config."""

    def __init__(self, is_wanted: Callable[[Node], bool]) -> None:
        self._is_wanted = is_wanted

    def find_nodes(self, model: GraphModule) -> Iterator[Node]:
        return filter(self._is_wanted, model.graph.nodes)


def _has(preset: str, preset_of: Callable[[Node], str], node: Node) -> bool:
    """An input or the output is as wide as the widest layer that it touches."""
    if node.op not in ("placeholder", "output"):
        return preset_of(node) == preset
    touched = map(preset_of, [*node.users, *node.all_input_nodes])
    return max(touched, key=_NARROWEST_FIRST.index, default="") == preset


def _is_widening(preset_of: Callable[[Node], str], node: Node) -> bool:
    is_narrow = op_name(node) in ("linear", "convolution") and preset_of(node) == "int8"
    found = readers(node) if is_narrow else []
    return bool(found) and all(r.op != "output" and preset_of(r) == "a16w8" for r in found)
