"""``xnnpack.fuse_embedding``"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from et_passkit.builtin.xnnpack import patches
from et_passkit.engine import Editor, Program, Rewrite, arguments, operand, require, shape, value
from et_passkit.engine.ops import spelling

patches.EMBEDDING_BYTE.load()

_OPS = torch.ops.quantized_decomposed
_SCALING = {
    "dequantize_per_channel": ("scales", "zero_points"),
    "dequantize_affine": ("scale", "zero_point"),  # What torchao's quantize_ leaves.
}


@dataclass(frozen=True)
class Lookup:
    node: Node
    codes: Node
    scales: Node
    zero_points: Node | None


class FuseEmbedding(Rewrite[Lookup]):
    """Without this, every call would dequantize the whole table to read a few rows.

    embedding(dequantize(table), indices)  ->  embedding_byte(table, indices), or embedding_4bit
    """

    anchors = ("embedding",)
    verb = "fused"

    def match(self, node: Node, program: Program) -> Lookup | None:
        if (names := _SCALING.get(spelling(operand(node)))) is None:
            return None
        return Lookup(node, *map(arguments(operand(node)).__getitem__, ("input", *names)))

    def check(self, found: Lookup, program: Program) -> None:
        table = arguments(operand(found.node))
        is_by_row = table.get("axis", 0) == 0 and table.get("block_size", [1])[0] == 1
        require(is_by_row, "its scales are not by row")
        require(value(found.codes).dtype in (torch.int8, torch.uint8), "its codes are not bytes")
        require(value(operand(found.node, 1)).dtype == torch.int64, "its indices are not int64")
        stored = filter(None, (found.codes, found.scales, found.zero_points))
        require(all(program.constant(part) is not None for part in stored), "it is computed")

    def replace(self, found: Lookup, edit: Editor) -> None:
        (rows, width), table = shape(found.codes), arguments(operand(found.node))

        def in_float(node: Node | None) -> Node | None:
            stored = edit.program.constant(node) if node else None
            if stored is None or (node is found.zero_points and not stored.any()):
                return None
            by_row = stored.reshape(rows, -1).squeeze(1).to(value(found.node).dtype)
            return edit.constant(by_row, "scaling", sources=())

        fused, codes, limits = (
            _OPS.embedding_byte,
            found.codes,
            torch.iinfo(value(found.codes).dtype),
        )
        least, most = limits.min, limits.max
        if (table["quant_min"], table["quant_max"], width % 2) == (-8, 7, 0):
            fused, least, most = _OPS.embedding_4bit, -8, 7
            stored: Any = edit.program.constant(codes)
            nibbles = (stored - least).byte()
            codes = edit.constant(nibbles[:, ::2] * 16 + nibbles[:, 1::2], "codes", sources=())
        operands = codes, in_float(found.scales), in_float(found.zero_points), least, most
        edit.replace(found.node, edit.call(fused.default, *operands, operand(found.node, 1)))
