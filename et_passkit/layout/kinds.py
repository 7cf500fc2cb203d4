"""How operators that no vendor rule pins relate to storage order."""

from __future__ import annotations

from enum import Enum, auto

from torch.fx import Node

from et_passkit.engine import (
    arguments,
    is_pointwise,
    is_tensor,
    normalize_axis,
    op_name,
    shape,
    value,
)
from et_passkit.engine.internals import pytree


class Kind(Enum):
    RESHAPE = auto()  # Reinterprets bytes.
    PERMUTE = auto()  # Reads any order and writes any.
    ELEMENTWISE = auto()  # Any order, the same for all operands.
    ALONG_AXES = auto()  # Any order, with its axes remapped.
    SIZE = auto()  # Reads no data.
    UNKNOWN = auto()  # Gets the logical order.


AXIS_ARGUMENT = {
    **dict.fromkeys(("cat", "slice", "split", "select", "softmax", "log_softmax", "cumsum"), "dim"),
    **dict.fromkeys(("sum", "mean", "amax", "amin"), "dim"),
    **dict.fromkeys(("quantize", "dequantize"), "axis"),
    "flip": "dims",
}
_SAME_POSITIONS = ("clone", "alias", "to", "quantize", "dequantize")


def kind_of(node: Node) -> Kind:
    name = op_name(node)
    if name in ("view", "squeeze", "unsqueeze"):
        return Kind.RESHAPE
    if name == "permute":
        return Kind.PERMUTE
    if name in ("sym_size", "sym_numel"):
        return Kind.SIZE
    if name in ("pad", "batch_norm") or AXIS_ARGUMENT.get(name) in arguments(node):
        ranks = {len(shape(source)) for source in data_operands(node)}
        return Kind.ALONG_AXES if len(ranks) == 1 and ranks != {0} else Kind.UNKNOWN
    if (name in _SAME_POSITIONS or is_pointwise(node)) and is_tensor(node):
        return Kind.ELEMENTWISE
    return Kind.UNKNOWN


def data_operands(node: Node) -> list[Node]:
    """The tensors that an operator works along; its other operands are per-axis parameters."""
    return list(dict.fromkeys(pytree.tree_leaves(next(iter(arguments(node).values())))))


def axes_of(node: Node) -> list[int]:
    """The axes that an `AXIS_ARGUMENT` names, none negative."""
    name, rank = op_name(node), len(shape(data_operands(node)[0]))
    given = arguments(node)[AXIS_ARGUMENT[name]]
    if isinstance(given, int):
        return [normalize_axis(given, rank)]
    return [
        normalize_axis(axis, rank) for axis in (given if given or name == "flip" else range(rank))
    ]


def dropped_axes(node: Node) -> list[int]:
    """The axes that ``select``, or a reduction without keepdim, removes."""
    drops = is_tensor(node) and value(node).dim() < len(shape(data_operands(node)[0]))
    return axes_of(node) if drops else []
