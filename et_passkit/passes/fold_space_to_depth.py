"""``core.fold_space_to_depth``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine import (
    Blocks,
    Convolution,
    Editor,
    Movement,
    Program,
    Rewrite,
    float_weight,
    movements_into,
    op_name,
    require,
    users,
)


@dataclass(frozen=True)
class Gathered:
    movement: Movement
    blocks: Blocks
    conv: Convolution

    def in_pixels(self, sizes: tuple[int, ...]) -> tuple[int, int]:
        """A kernel, stride or padding that counts blocks, counted in pixels."""
        return sizes[0] * self.blocks.rows, sizes[1] * self.blocks.columns


@dataclass(frozen=True)
class FoldSpaceToDepth(Rewrite[Gathered]):
    """A convolution can read the blocks of pixels where they are.

        conv(space_to_depth(x, r), w, stride=s, padding=p)
            ->  conv(x, depth_to_space(w, r), stride=s * r, padding=p * r)

    Attributes:
        max_stride: The largest stride that the target runs well.
        max_kernel: The largest kernel side that the target runs.
    """

    max_stride: int | None = None
    max_kernel: int | None = None

    anchors = ("convolution",)
    verb = "given its space-to-depth"

    def match(self, node: Node, program: Program) -> Gathered | None:
        conv = Convolution.at(node)
        if conv is None or conv.transposed:
            return None
        for movement in movements_into(conv.input):
            if blocks := movement.space_to_depth():
                return None if _is_free(movement, blocks) else Gathered(movement, blocks, conv)
        return None

    def check(self, found: Gathered, program: Program) -> None:
        conv = found.conv
        require(conv.groups == 1 or found.blocks.in_torch_order, "its groups mix source channels")
        block = found.blocks.rows * found.blocks.columns
        require(
            float_weight(conv.weight, program).shape[1] % block == 0, "its groups split a block"
        )
        require(conv.dilation == (1, 1), "it is dilated")
        require(conv.padding is not None, "its padding differs between the two sides")
        for what, sizes, limit in (
            ("stride", conv.stride, self.max_stride),
            ("kernel", conv.kernel, self.max_kernel),
        ):
            size = max(found.in_pixels(sizes))
            require(limit is None or size <= limit, f"a {what} of {size} is above the target's")
        require(
            all(op_name(user) == "convolution" for user in users(conv.input)),
            "the gathered tensor is also used elsewhere",
        )
        found.movement.require_replaceable(program, at=conv.node)

    def replace(self, found: Gathered, edit: Editor) -> None:
        conv, blocks = found.conv, found.blocks
        assert conv.padding is not None
        weight = float_weight(conv.weight, edit.program)
        if not blocks.in_torch_order:
            weight = weight[:, torch.tensor(blocks.order).argsort()]
        taps = weight.unflatten(1, (-1, blocks.rows, blocks.columns)).permute(0, 1, 4, 2, 5, 3)
        conv.replace(
            edit,
            input=found.movement.source,
            weight=taps.reshape(len(weight), -1, *found.in_pixels(conv.kernel)),
            stride=found.in_pixels(conv.stride),
            padding=found.in_pixels(conv.padding),
        )


def _is_free(movement: Movement, blocks: Blocks) -> bool:
    """In a channels-last tensor, neighbours in a row become channels by a view."""
    return blocks.rows == 1 and movement.operators == ["permute", "view", "permute"]
