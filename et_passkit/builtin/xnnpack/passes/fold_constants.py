"""``xnnpack.fold_constants``"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node, map_arg

from et_passkit.builtin.xnnpack.passes.floats import is_part_of_linear
from et_passkit.builtin.xnnpack.passes.storage import needs_channels_last
from et_passkit.engine import (
    Draft,
    GraphPass,
    Program,
    is_static,
    is_tensor,
    op_name,
    operand,
    shape,
    users,
    value,
)
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import is_pure, is_real

_MOST_GROWTH = 1 << 20  # In bytes, for one value.
_QUANTIZING = ("quantize", "dequantize", "choose_qparams")


class FoldConstants(GraphPass):
    """Positions, masks and tables are computed on every call, most of them outside the delegate.

        x + embedding(table, arange(128))  ->  x + weight

    Quantized weights stay quantized, and a value that would swell the file stays computed.
    """

    def run(self, draft: Draft) -> None:
        wanted, too_large = _read_constants(draft.program)
        if wanted and draft.open():
            wanted, too_large = _read_constants(draft.program)  # The copy has other nodes.
        for node in too_large:
            draft.remark(node, f"not stored: it has {_bytes(node):,} bytes")
        values: dict[Node, Any] = {}
        for node in wanted:
            _evaluate(node, draft.program, values)
        for node in reversed(wanted):
            edit = draft.editor(node)
            edit.replace(node, edit.constant(values[node].clone(), "values", node.all_input_nodes))
            draft.rewrites += 1


def _read_constants(program: Program) -> tuple[list[Node], list[Node]]:
    """The computed constants that something else reads: those to store, and those too large."""
    weights: dict[Node, set[Node]] = {}  # For each constant, the stored tensors that it comes from.
    for node in program.graph.nodes:
        if program.state_name(node) is not None:
            if program.is_constant(node) and is_real(program.stored(node)):
                weights[node] = {node}
        elif _is_foldable(node) and all(source in weights for source in _sources(node)):
            weights[node] = set().union(*(weights[source] for source in _sources(node)))
    constants, found, too_large = set(weights), [], []
    for node in reversed([node for node in weights if node.op == "call_function"]):
        readers = [user for user in users(node) if user not in constants]
        freed = (w for w in weights[node] if all(user in weights for user in users(w)))
        if readers and not _can_be_stored(node, readers):
            constants.remove(node)
        elif readers and _bytes(node) - sum(map(_bytes, freed)) > _MOST_GROWTH:
            constants.remove(node)
            too_large.append(node)
        elif readers:
            found.append(node)
    return found[::-1], too_large[::-1]


def _is_foldable(node: Node) -> bool:
    name = op_name(node)
    if node.op != "call_function" or "." in name or name.startswith(_QUANTIZING):
        return False
    results = pytree.tree_leaves(value(node))
    is_fixed = all(isinstance(y, torch.Tensor) and is_static(*y.shape) for y in results)
    is_weight_of_layer = name == "permute" and is_part_of_linear(node)
    return is_pure(node) and is_fixed and not is_weight_of_layer


def _sources(node: Node) -> list[Node]:
    return [] if op_name(node) == "full_like" else node.all_input_nodes


def _can_be_stored(node: Node, readers: list[Node]) -> bool:
    """An output must be fresh, and XNNPACK neither transposes nor quantizes a stored input."""
    if not is_tensor(node) or not value(node).is_contiguous() or 0 in shape(node):
        return False
    return not any(
        user.op == "output"
        or op_name(user).startswith(_QUANTIZING)
        or (needs_channels_last(user) and operand(user) is node)
        for user in readers
    )


def _evaluate(start: Node, program: Program, values: dict[Node, Any]) -> None:
    """Unlike `Program.constant` it takes expressions of any length, and runs shared parts once."""
    needed, pending = {start}, [start]
    while pending:
        fresh = set(_sources(pending.pop())) - needed - values.keys()
        needed |= fresh
        pending += fresh

    def read(node: Node) -> Any:
        return values[node] if node in values else torch.empty(shape(node), dtype=value(node).dtype)

    for node in sorted(needed):
        if node.op == "call_function":
            args, kwargs = map_arg((node.args, node.kwargs), read)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        else:
            values[node] = program.constant(node)


def _bytes(node: Node) -> int:
    return int(value(node).numel() * value(node).element_size())
