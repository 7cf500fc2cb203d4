"""``core.hoist_slices``"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    is_pointwise,
    is_static,
    is_tensor,
    normalize_axis,
    op_name,
    permutation_of,
    require,
    shape,
    users,
    value,
)
from et_passkit.engine.ops import RESHAPES, is_random

aten = torch.ops.aten
_ATTENTION = "scaled_dot_product_attention"
_COSTLY = ("linear", "matmul", "bmm", "layer_norm", _ATTENTION)

Axes = dict[str, int]
"""For each argument that must be sliced, the axis."""


@dataclass(frozen=True)
class Region:
    """The operators whose results matter only in ``rows``, from the last to the first."""

    reader: Node
    rows: range
    nodes: dict[Node, tuple[int, Axes]]


class HoistSlices(Rewrite[Region]):
    """Rows that are thrown away need not be computed.

        (x + mlp(norm(x)))[:, 0]  ->  x[:, 0] + mlp(norm(x[:, 0]))

    A classifier reads one token of its last block, so that block needs one query and one row of
    its MLP.
    """

    anchors = ("select", "slice")
    verb = "hoisted"

    def match(self, node: Node, program: Program) -> Region | None:
        args = arguments(node)
        source, sizes = args["input"], shape(args["input"])
        if len(node.all_input_nodes) > 1 or not is_static(*sizes):
            return None
        axis = normalize_axis(args["dim"], len(sizes))
        if op_name(node) == "select":
            rows = range(sizes[axis])[args["index"] :][:1]
        else:
            rows = range(sizes[axis])[args["start"] : args["end"] : args["step"]]
        if not 0 < 2 * len(rows) <= sizes[axis]:
            return None

        # For each operand, the axis on which each of its users slices it.
        wanted: dict[Node, dict[Node, int]] = {source: {node: axis}}
        nodes = {}
        while wanted:
            latest = max(wanted)
            readers = wanted.pop(latest)
            axis, *others = set(readers.values())
            if others or readers.keys() != set(users(latest)) or program.is_constant(latest):
                continue
            axes = _operand_axes(latest, axis) or {}
            sliced = (arguments(latest)[key] for key in axes)
            if any(value(n).dtype == torch.bool and not program.is_constant(n) for n in sliced):
                continue  # See _sliced.
            if axes:
                nodes[latest] = axis, axes
                for key, operand_axis in axes.items():
                    wanted.setdefault(arguments(latest)[key], {})[latest] = operand_axis
        return Region(node, rows, nodes) if any(op_name(n) in _COSTLY for n in nodes) else None

    def check(self, region: Region, program: Program) -> None:
        for node in region.nodes:
            require(not program.is_written(node, node.prev), f"{node.name} is changed in place")

    def replace(self, region: Region, edit: Editor) -> None:
        rows, built = region.rows, dict[tuple[Node, int], Node]()
        for node, (axis, axes) in reversed(region.nodes.items()):
            here, operands = edit.before(node), {}
            for key, operand_axis in axes.items():
                part = arguments(node)[key], operand_axis
                if part not in built:
                    built[part] = _sliced(here, *part, rows)
                operands[key] = built[part]
            if op_name(node) in RESHAPES:
                sizes = [*shape(node)[:axis], len(rows), *shape(node)[axis + 1 :]]
                built[node, axis] = here.reshape(operands["input"], sizes)
            else:
                built[node, axis] = here.call_like(node, **operands)
        last, (axis, _) = next(iter(region.nodes.items()))
        result = edit.reshape(built[last, axis], shape(region.reader))
        edit.substitute(region.reader, result, region.nodes)


def _sliced(edit: Editor, node: Node, axis: int, rows: range) -> Node:
    """A constant mask is sliced now, since an NPU may leave a slice of booleans to the CPU."""
    is_mask = value(node).dtype == torch.bool and not edit.program.in_branch(node)
    if is_mask and (mask := edit.program.constant(node)) is not None:
        return edit.constant(mask.index_select(axis, torch.tensor(rows)), "mask")
    return edit.call(aten.slice.Tensor, node, axis, rows.start, rows.stop, rows.step)


def _operand_axes(node: Node, axis: int) -> Axes | None:
    """What to slice to get a slice of the node's result, if the rows of that axis never mix."""
    tensors = {key: arg for key, arg in arguments(node).items() if is_tensor(arg)}
    if not is_tensor(node) or not all(is_static(*shape(arg)) for arg in tensors.values()):
        return None
    axes = _by_operator(node, axis, tensors)
    # One value in two roles, as in attention(x, x, x), would have to be both sliced and whole.
    roles = {(arg, axes.get(key)) for key, arg in tensors.items()}
    return axes if len(roles) == len(set(tensors.values())) else None


def _by_operator(node: Node, axis: int, tensors: dict[str, Node]) -> Axes:
    name, args, rank = op_name(node), arguments(node), len(shape(node))
    behind = rank - 1 - axis

    def broadcast(*keys: str) -> Axes:
        found = {key: len(shape(tensors[key])) - 1 - behind for key in keys if key in tensors}
        return {key: at for key, at in found.items() if at >= 0 and shape(tensors[key])[at] > 1}

    if name in ("clone", "alias") or (name == "dropout" and not args["train"]):
        return {"input": axis}
    if is_pointwise(node) and not is_random(node):
        return broadcast(*tensors)
    if name == "linear" and behind and len(shape(args["weight"])) == 2:
        return {"input": axis}
    if name == "layer_norm" and behind >= len(args["normalized_shape"]):
        return {"input": axis}
    if name == "softmax" and normalize_axis(args["dim"], rank) != axis:
        return {"input": axis}
    if name in ("matmul", "bmm") and behind == 1 and min(map(_rank, tensors.values())) > 1:
        return broadcast("input")
    if name == _ATTENTION and behind == 1 and not args["is_causal"] and not args["dropout_p"]:
        return broadcast("query", "attn_mask")
    if order := permutation_of(node):
        return {"input": order[axis]}
    if name in RESHAPES:
        before, after = shape(args["input"]), shape(node)
        for at, size in enumerate(before):
            if size == after[axis] and math.prod(before[:at]) == math.prod(after[:axis]):
                return {"input": at}
    return {}


def _rank(node: Node) -> int:
    return len(shape(node))
