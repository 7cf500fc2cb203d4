"""``qualcomm.guard_max_pool``"""

from __future__ import annotations

from dataclasses import astuple, dataclass

import torch
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    input_qparams,
    is_static,
    is_tensor,
    operand,
    require,
    shape,
    users,
    value,
)
from et_passkit_qualcomm.passes.folded import require_unfolded

aten = torch.ops.aten


@dataclass(frozen=True)
class Window:
    """How a pool moves along one axis. The defaults leave the axis as it is."""

    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def positions(self, size: int, ceil_mode: bool) -> int:
        """How many there are once the padding is part of the image."""
        room = size + 2 * self.padding - self.dilation * (self.kernel - 1) - 1
        return (room + (self.stride - 1) * ceil_mode) // self.stride + 1


@dataclass(frozen=True)
class Pools:
    """Pools that together do what ``node`` does: rows, columns and ``ceil_mode`` of each."""

    node: Node
    turns: list[tuple[Window, Window, bool]]

    @property
    def results(self) -> list[Node]:
        return [self.node] if is_tensor(self.node) else users(self.node)


class GuardMaxPool(Rewrite[Pools]):
    """The backend moves a max pool's padding into a ``pad`` of rank 4.

        max_pool(x, ceil_mode=True)  ->  max_pool(x), or one pool for each axis
        max_pool(x of rank 3)        ->  squeeze(max_pool(unsqueeze(x)))

    With ``ceil_mode`` that keeps a last window of padding alone, which PyTorch drops, and the
    result grows. Without a batch axis it crashes, as any max pool does whose stride is left out.
    """

    anchors = ("max_pool2d", "max_pool2d_with_indices")
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Pools | None:
        args, sizes = arguments(node), shape(operand(node))
        settings = args["kernel_size"], args["stride"] or args["kernel_size"]
        pairs = [list(s) * (2 // len(s)) for s in (*settings, args["padding"], args["dilation"])]
        rows, columns = (Window(*axis) for axis in zip(*pairs, strict=True))
        is_padded = rows.padding or columns.padding
        if is_padded and args["ceil_mode"]:
            require(is_static(*sizes[-2:]), "its last window depends on a dynamic size")
            height, width = sizes[-2:]
            maxima = value(node) if is_tensor(node) else value(node)[0]
            wanted = maxima.shape[-2:]
            if (rows.positions(height, True), columns.positions(width, True)) != wanted:
                down = rows.positions(height, False) < wanted[0]
                across = columns.positions(width, False) < wanted[1]
                if down == across:
                    return Pools(node, [(rows, columns, False)])
                return Pools(node, [(rows, Window(), down), (Window(), columns, across)])
        is_fatal = not args["stride"] or (is_padded and len(sizes) == 3)
        return Pools(node, [(rows, columns, args["ceil_mode"])]) if is_fatal else None

    def check(self, pools: Pools, program: Program) -> None:
        require_unfolded(pools.node)
        node = pools.node
        only_values = is_tensor(node) or all(u.args[1] == 0 or not u.users for u in users(node))
        require(only_values, "its indices are used")

    def replace(self, pools: Pools, edit: Editor) -> None:
        x = operand(pools.node)
        qparams, unbatched = input_qparams(x), len(shape(x)) == 3
        if unbatched:
            x = edit.requantize(edit.call(aten.unsqueeze.default, x, 0), qparams)
        for turn, (rows, columns, ceil_mode) in enumerate(pools.turns):
            x = edit.requantize(x, qparams) if turn else x
            settings = map(list, zip(astuple(rows), astuple(columns), strict=True))
            x = edit.emit(functional.max_pool2d, x, *settings, ceil_mode)
        if unbatched:
            x = edit.call(aten.squeeze.dims, edit.requantize(x, qparams), [0])
        for result in pools.results:
            if result.users:
                edit.substitute(result, x)
            else:
                edit.erase(result)
