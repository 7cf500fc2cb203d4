"""``arm.lower_1d_pools``"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, is_tensor, require, shape, users
from et_passkit_arm.storage import MAX_WINDOW, channels_first, channels_last, require_plain

aten = torch.ops.aten


@dataclass(frozen=True)
class Pool:
    node: Node
    input: Node
    outputs: int

    @property
    def is_average(self) -> bool:
        return is_tensor(self.node)

    @property
    def results(self) -> list[Node]:
        return [self.node] if self.is_average else [r for r in users(self.node) if r.users]

    @property
    def window(self) -> int | None:
        """The length of the windows, if they tile the input."""
        window, rest = divmod(shape(self.input)[-1], self.outputs)
        return None if rest else window


@dataclass(frozen=True)
class Lower1DPools(Rewrite[Pool]):
    """A 1-D adaptive pool is left on the CPU, and cuts the delegate in two.

        adaptive_max_pool1d(x, n)  ->  max_pool2d(x with a window in each row, stride=1)
        adaptive_avg_pool1d(x, n)  ->  linear(x, a row of equal weights for each window)

    An average pool's result would share its input's quantization grid, which costs over 1 dB.

    Attributes:
        shortens_first: Where transposes are slow, pool each window in part and average the parts.
    """

    shortens_first: bool = False

    anchors = ("adaptive_avg_pool1d", "adaptive_max_pool1d")
    verb = "lowered"

    def match(self, node: Node, program: Program) -> Pool | None:
        args = arguments(node)
        return Pool(node, args["input"], *args["output_size"])

    def check(self, pool: Pool, program: Program) -> None:
        require(all(r is pool.node or r.args[1] == 0 for r in pool.results), "its indices are used")
        require_plain(pool.input, *pool.results)
        require(len(shape(pool.input)) == 3, "it has no batch")
        if pool.is_average:
            require(pool.node.graph is program.graph, "a branch cannot own its weights")
        else:
            require(pool.window, "its windows overlap")
            require(_split(pool.window or 0)[1] <= MAX_WINDOW, "its window is above the chip's")

    def replace(self, pool: Pool, edit: Editor) -> None:
        x, (short, long) = pool.input, _split(pool.window or 1)
        if not pool.is_average:
            for run in (long,) if short == 1 else (short, long):
                x = _pool_runs(edit, aten.max_pool2d.default, x, run)
        elif self.shortens_first and short > 1 and long <= MAX_WINDOW:
            batch, channels, _ = shape(x)
            windows = edit.reshape(channels_last(edit, x), [-1, long, short, channels])
            x = edit.call(aten.avg_pool2d.default, channels_first(edit, windows), [long, 1], [1, 1])
            x = edit.call(aten.mean.dim, x, [2, 3])
            x = channels_first(edit, edit.reshape(x, [batch, -1, channels]))
        else:
            weight = edit.constant(_averages(shape(x)[-1], pool.outputs), "average")
            x = edit.call(aten.linear.default, x, weight)
        for old in pool.results:
            edit.replace(old, edit.strided_like(x, old))
        for unused in users(pool.node):
            edit.erase(unused)


def _split(length: int) -> tuple[int, int]:
    """The two factors that are closest to each other, the smaller first."""
    short = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    return short, length // short


def _averages(length: int, outputs: int) -> torch.Tensor:
    weight = torch.zeros(outputs, length)
    for k, row in enumerate(weight):
        window = row[k * length // outputs : math.ceil((k + 1) * length / outputs)]
        window.fill_(1 / len(window))
    return weight


def _pool_runs(edit: Editor, op: Any, x: Node, run: int) -> Node:
    """Pool each ``run`` neighbours. As rows of one image, they need no stride and no batch."""
    batch, channels, _ = shape(x)
    image = channels_first(edit, edit.reshape(channels_last(edit, x), [1, -1, run, channels]))
    pooled = channels_last(edit, edit.call(op, image, [1, run], [1, 1]))
    return channels_first(edit, edit.reshape(pooled, [batch, -1, channels]))
