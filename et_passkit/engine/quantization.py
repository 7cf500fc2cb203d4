"""Read the quantize and dequantize nodes around an operator."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Registers the operators.
from torch.fx import Node

from et_passkit.engine import aliasing
from et_passkit.engine.ops import arguments, op_name, operand, spelling, users


@dataclass(frozen=True)
class Grid:
    """The values that a per-tensor quantization can represent."""

    scale: float
    zero_point: int
    quant_min: int
    quant_max: int
    dtype: torch.dtype

    @property
    def arguments(self) -> tuple[Any, ...]:
        return astuple(self)


def grid(node: Node) -> Grid | None:
    """The parameters of a per-tensor quantize or dequantize node, if they are literals."""
    if not spelling(node).endswith("quantize_per_tensor"):
        return None
    args = arguments(node)
    fields = [args.get(name) for name in Grid.__dataclass_fields__]
    literal = all(field is not None and not isinstance(field, Node) for field in fields)
    return Grid(*fields) if literal else None  # type: ignore[arg-type]


def input_grid(node: Node) -> Grid | None:
    """The grid that a node's values lie on because it is a dequantize, never changed in place."""
    found = grid(node) if op_name(node) == "dequantize" else None
    if found is None or any(aliasing.writes_to(aliasing.views(node))):
        return None
    # Codes from elsewhere may lie outside the stated range, where quantizing again would clamp.
    limits = torch.iinfo(found.dtype)
    full_range = (found.quant_min, found.quant_max) == (limits.min, limits.max)
    return found if full_range or grid(operand(node)) == found else None


def output_grid(node: Node) -> Grid | None:
    """The grid that every user puts a node's values on because it is a quantize."""
    grids = {grid(user) if op_name(user) == "quantize" else None for user in users(node)}
    return grids.pop() if len(grids) == 1 else None
