"""The part of ``node.meta`` that passes put there, as opposed to torch's own bookkeeping."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

# Every replay writes these anew, so a difference in them is no change.
_BOOKKEEPING = frozenset(
    "val tensor_meta stack_trace nn_module_stack source_fn_stack torch_fn original_aten "
    "from_node seq_nr debug_handle desc example_value unbacked_bindings spec "
    "eager_input_vals".split()
)
# ExecuTorch and torchao keep these for their own later stages. They say where a node goes, not
# what it computes, and may refer to nodes and observers.
_DIRECTIVES = frozenset({"custom", "delegation_tag", "partitioner_tag", "quantization_annotation"})


def annotations_of(node: Node) -> dict[str, Any]:
    """What a backend may read from a node, and a diff or a reproducer must hold."""
    keys = node.meta.keys() - _BOOKKEEPING - _DIRECTIVES
    return {key: node.meta[key] for key in sorted(keys, key=str)}


def directives_of(node: Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in sorted(node.meta.keys() & _DIRECTIVES) if node.meta[key]}


def own_annotations(graph: Graph) -> None:
    """Give a copied graph annotations of its own, so that a pass can edit them in place."""
    _copy_annotations(graph, lambda node: node.meta.keys() - _BOOKKEEPING)


def rebind_quantization(graph: Graph) -> None:
    """A quantization annotation names operands by node, so a copied graph needs its own."""
    _copy_annotations(graph, lambda node: {"quantization_annotation"})


def _copy_annotations(graph: Graph, keys_of: Callable[[Node], set[str]]) -> None:
    found = [(node, key) for node in graph.nodes for key in keys_of(node) if key in node.meta]
    twins = {node.name: node for node in graph.nodes} if found else {}
    for node, key in found:
        node.meta[key] = _copied(node.meta[key], twins)


def _copied(item: Any, twins: dict[str, Node]) -> Any:
    """Containers and dataclasses are copied, nodes become their twins, and the rest is shared."""
    if isinstance(item, Node):
        return twins.get(item.name, item)
    if type(item) is dict:
        return {_copied(key, twins): _copied(part, twins) for key, part in item.items()}
    if type(item) in (list, tuple, set):
        return type(item)(_copied(part, twins) for part in item)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        parts = {f.name: getattr(item, f.name) for f in dataclasses.fields(item)}
        twin = copy.copy(item)
        for name, part in parts.items():
            object.__setattr__(twin, name, _copied(part, twins))
        return twin
    return item
