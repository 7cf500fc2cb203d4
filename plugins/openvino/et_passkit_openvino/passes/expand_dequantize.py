"""``openvino.expand_dequantize``"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    only_user,
    op_name,
    operand,
    require,
    shape,
    value,
)


@dataclass(frozen=True)
class Codes:
    """``scale`` and ``zero_point`` have the rank of the codes."""

    dequantize: Node
    scale: Tensor
    zero_point: Tensor


class ExpandDequantize(Rewrite[Codes]):
    """OpenVINO takes a dequantize only as the end of a quantize, so folded weights crash it.

        dequantize(codes, scale, zero_point)  ->  (float(codes) - zero_point) * scale

    That is its own form of a compressed weight. One that is still in float is stored as codes.
    """

    anchors = ("dequantize",)
    verb = "expanded"

    def match(self, node: Node, program: Program) -> Codes | None:
        codes, args = operand(node), arguments(node)
        if op_name(codes) == "quantize" and not program.is_constant(codes):
            return None
        require(not program.in_branch(node), "it is in a branch")
        sizes = [1] * len(shape(node))
        if "axis" in args:
            sizes[args["axis"]] = -1

        def fixed(name: str) -> Tensor:
            given: Any = args.get(name, args.get(f"{name}s")) or 0
            known = program.constant(given) if isinstance(given, Node) else given
            require(known is not None, f"its {name} is computed on each call")
            known = torch.as_tensor(known).to(value(node).dtype)
            require("axis" in args or known.numel() == 1, "it has a scale for each group")
            return known.reshape(sizes)

        return Codes(node, fixed("scale"), fixed("zero_point"))

    def replace(self, found: Codes, edit: Editor) -> None:
        node, scale, zero_point = found.dequantize, found.scale, found.zero_point
        codes, limits = operand(node), [arguments(node)[f"quant_{end}"] for end in ("min", "max")]
        stored = edit.program.constant(codes) if op_name(codes) == "quantize" else None
        if stored is not None and limits == [0, 15] and (layer := _in_rows(node)):
            # OpenVINO's kernels take groups with the rows on an axis of their own.
            node, rows = layer, shape(layer)[0]
            stored, scale, zero_point = (
                x.reshape(rows, -1, x.shape[1]) for x in (stored, scale, zero_point)
            )
            pairs = edit.constant(stored[..., ::2] | stored[..., 1::2] << 4, "codes", ())
            codes = edit.reshape(edit.emit(_unpacked, pairs), stored.shape)
        elif stored is not None:
            codes = edit.constant(stored, "codes", ())
        result = edit.emit(lambda x: x.to(scale.dtype), codes)
        if zero_point.any():
            offset = zero_point.to(value(codes).dtype)  # In float, it would get a slower kernel.
            result = edit.emit(lambda x, zero: x - zero.to(x.dtype), result, offset)
        result = edit.emit(torch.mul, result, scale)
        edit.substitute(
            node, result if node is found.dequantize else edit.reshape(result, shape(node))
        )


def _in_rows(groups: Node) -> Node | None:
    """The view that joins groups of an even size to the rows of a matrix."""
    view = only_user(groups)
    if not view or op_name(view) != "view" or {len(shape(groups)), len(shape(view))} != {2}:
        return None
    size = shape(groups)[1]
    is_by_group = arguments(groups).get("axis") == 0 and not size % 2 and not shape(view)[1] % size
    return view if is_by_group else None


def _unpacked(pairs: Tensor) -> Tensor:
    """OpenVINO takes exactly this for a constant of 4 bits."""
    return torch.stack((torch.bitwise_and(pairs, 15), torch.bitwise_right_shift(pairs, 4)), -1)
