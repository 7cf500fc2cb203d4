"""``core.slice_padding``"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import Editor, Program, arguments, is_static, op_name, require, shape
from et_passkit.passes.axis_steps import take
from et_passkit.passes.legalising import Legalising, substitute_results

_MODES = {
    f"{operator}_pad{rank}d": mode
    for operator, mode in (("reflection", "reflect"), ("replication", "replicate"))
    for rank in (1, 2, 3)
}
_MOST_SLICES = 512  # Each reflected or repeated position is one. A 1,024-point STFT needs this.


class SlicePadding(Legalising[tuple[Node, str, list[int]]]):
    """Padding that copies the input's own edges needs no operator of its own.

    pad(x, (1, 1), "circular")  ->  cat([x[..., -1:], x, x[..., :1]], -1)

    Traits:
        reflect, replicate, circular: It has that mode.
        1d, 2d, 3d: It pads so many axes.
        unbatched: It has no batch axis.
        cropping: An amount is negative.
    """

    anchors = ("pad", *_MODES)

    def match(self, node: Node, program: Program) -> tuple[Node, str, list[int]] | None:
        args = arguments(node)
        mode = _MODES.get(op_name(node)) or args.get("mode", "constant")
        amounts = args.get("pad") or args.get("padding")
        if mode == "constant" or len(node.all_input_nodes) > 1 or not amounts:
            return None
        rank = len(amounts) // 2
        has = {
            mode: True,
            f"{rank}d": True,
            "unbatched": len(shape(node)) == rank + 1,
            "cropping": min(amounts) < 0,
        }
        if not self.is_wanted(has):
            return None
        require(is_static(*shape(node)[-rank:]), "its sizes are dynamic")
        is_few = mode == "circular" or max(amounts) <= _MOST_SLICES
        require(is_few, f"it would take more than {_MOST_SLICES} slices on one side")
        return node, mode, amounts

    def replace(self, match: tuple[Node, str, list[int]], edit: Editor) -> None:
        node, mode, amounts = match
        source, positions = arguments(node)["input"], {}
        for dim, sides in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
            ramp = torch.arange(int(shape(source)[-dim]), dtype=torch.float64)[None]
            positions[len(shape(node)) - dim] = functional.pad(ramp, sides, mode)[0].long().tolist()

        def padded(x: Tensor) -> Tensor:
            for dim, indices in positions.items():
                x = take(x, dim, indices)
            return x

        substitute_results(edit, node, [edit.emit(padded, source)])
