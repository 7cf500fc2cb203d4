"""Read the quantize and dequantize nodes around an operator."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine import aliasing
from et_passkit.engine.ops import arguments, op_name, operand, spelling, users


@dataclass(frozen=True)
class QuantParams:
    """The arguments of a per-tensor quantize or dequantize."""

    scale: float
    zero_point: int
    quant_min: int
    quant_max: int
    dtype: torch.dtype

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The fields as a tuple."""
        return astuple(self)


def qparams_of(node: Node) -> QuantParams | None:
    """The parameters of a per-tensor quantize or dequantize node, if they are literals."""
    if not spelling(node).endswith("quantize_per_tensor"):
        return None
    args = arguments(node)
    fields = [args.get(name) for name in QuantParams.__dataclass_fields__]
    literal = all(field is not None and not isinstance(field, Node) for field in fields)
    return QuantParams(*fields) if literal else None  # type: ignore[arg-type]


def input_qparams(node: Node) -> QuantParams | None:
    """The parameters of a dequantize whose result is never changed in place."""
    found = qparams_of(node) if op_name(node) == "dequantize" else None
    if found is None or any(aliasing.writes_to(aliasing.views(node))):
        return None
    # Codes from elsewhere may lie outside the stated range, where quantizing again would clamp.
    limits = torch.iinfo(found.dtype)
    full_range = (found.quant_min, found.quant_max) == (limits.min, limits.max)
    return found if full_range or qparams_of(operand(node)) == found else None


def output_qparams(node: Node) -> QuantParams | None:
    """The parameters with which every user quantizes a node, if they all do so alike."""
    found = {qparams_of(user) if op_name(user) == "quantize" else None for user in users(node)}
    return found.pop() if len(found) == 1 else None
