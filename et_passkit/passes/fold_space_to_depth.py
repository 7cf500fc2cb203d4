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
class SpaceToDepthConv:
    movement: Movement
    blocks: Blocks
    conv: Convolution

    def in_pixels(self, sizes: tuple[int, ...]) -> tuple[int, int]:
        """A kernel, stride or padding that counts blocks, counted in pixels."""
        return sizes[0] * self.blocks.rows, sizes[1] * self.blocks.columns


@dataclass(frozen=True)
class FoldSpaceToDepth(Rewrite[SpaceToDepthConv]):
    """A convolution can read the blocks of pixels where they are.

        conv(space_to_depth(x, r), w, stride=s, padding=p)
            ->  conv(x, depth_to_space(w, r), stride=s * r, padding=p * r)

    Attributes:
        max_stride: The largest stride that the target runs well.
        max_kernel: The largest kernel side that the target runs.
        keep_row_views: Leave a block of one row that is spelled as a view of a channels-last
            tensor. On a target that stores images so, it moves nothing already.
    """

    max_stride: int | None = None
    max_kernel: int | None = None
    keep_row_views: bool = False

    anchors = ("convolution",)
    verb = "given its space-to-depth"

    def match(self, node: Node, program: Program) -> SpaceToDepthConv | None:
        conv = Convolution.at(node)
        if conv is None or conv.transposed:
            return None
        for movement in movements_into(conv.input):
            if blocks := movement.space_to_depth():
                is_kept = self.keep_row_views and movement.is_channels_last_view
                return None if is_kept else SpaceToDepthConv(movement, blocks, conv)
        return None

    def check(self, found: SpaceToDepthConv, program: Program) -> None:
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

    def replace(self, found: SpaceToDepthConv, edit: Editor) -> None:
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
