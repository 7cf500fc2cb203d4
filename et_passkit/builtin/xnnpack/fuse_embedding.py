"""``xnnpack.fuse_embedding``"""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.builtin.xnnpack import patches
from et_passkit.engine import Editor, Program, Rewrite, arguments, require, value
from et_passkit.engine.ops import spelling

patches.EMBEDDING_BYTE.load()


class FuseEmbedding(Rewrite[Node]):
    """Without this, every call would dequantize the whole table to read a few rows.

    embedding(dequantize(table), indices)  ->  embedding_byte(table, indices)
    """

    anchors = ("embedding",)
    verb = "fused"

    def match(self, node: Node, program: Program) -> Node | None:
        return node if spelling(arguments(node)["weight"]) == "dequantize_per_channel" else None

    def check(self, embedding: Node, program: Program) -> None:
        args = arguments(embedding)
        table = arguments(args["weight"])
        require(table["axis"] == 0, "its scales are not by row")
        require(value(args["indices"]).dtype == torch.int64, "its indices are not int64")
        floats = (value(table[key]).dtype for key in ("scales", "zero_points") if table[key])
        require(set(floats) == {value(embedding).dtype}, "the kernel needs float zero points")

    def replace(self, embedding: Node, edit: Editor) -> None:
        args = arguments(embedding)
        table = arguments(args["weight"])
        stored = (table[k] for k in ("input", "scales", "zero_points", "quant_min", "quant_max"))
        fused = torch.ops.quantized_decomposed.embedding_byte.default
        edit.replace(embedding, edit.call(fused, *stored, args["indices"]))
