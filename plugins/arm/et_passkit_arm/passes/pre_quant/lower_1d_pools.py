"""``arm.lower_1d_pools``"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import Editor, Program, Rewrite, arguments, is_tensor, require, shape, users
from et_passkit_arm.planning.limits import MAX_WINDOW
from et_passkit_arm.storage import channels_first, channels_last, require_static_float32

_MOST_WEIGHTS = 4096  # In int8, about the size of the smallest .pte, so that none grows by much.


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


class Lower1DPools(Rewrite[Pool]):
    """A 1-D adaptive pool is left on the CPU, and cuts the delegate in two.

        adaptive_max_pool1d(x, n)  ->  max_pool2d(x with a window in each row, stride=1)
        adaptive_avg_pool1d(x, n)  ->  mean(x with a window in each row, -1)

    Windows of uneven length become a linear layer, with a row of equal weights for each.
    """

    anchors = ("adaptive_avg_pool1d", "adaptive_max_pool1d")
    verb = "lowered"

    def match(self, node: Node, program: Program) -> Pool | None:
        args = arguments(node)
        return Pool(node, args["input"], *args["output_size"])

    def check(self, pool: Pool, program: Program) -> None:
        require(all(r is pool.node or r.args[1] == 0 for r in pool.results), "its indices are used")
        require_static_float32(pool.input, *pool.results)
        require(len(shape(pool.input)) == 3, "it has no batch")
        if pool.is_average and not pool.window:
            weights = shape(pool.input)[-1] * pool.outputs
            require(weights <= _MOST_WEIGHTS, f"its uneven windows would take {weights:,} weights")
            require(not program.in_branch(pool.node), "a branch cannot own its weights")
        elif not pool.is_average:
            require(pool.window, "its windows overlap")
            require(_split(pool.window or 0)[1] <= MAX_WINDOW, "its window is above the chip's")

    def replace(self, pool: Pool, edit: Editor) -> None:
        short, long = _split(pool.window or 1)
        if not pool.is_average:
            x = edit.emit(_max_of_runs, pool.input, (long,) if short == 1 else (short, long))
        elif pool.window:
            x = edit.emit(_mean_of_runs, pool.input, pool.window)
        else:
            weight = edit.constant(_averages(shape(pool.input)[-1], pool.outputs), "average", ())
            x = edit.emit(functional.linear, pool.input, weight)
        for old in pool.results:
            edit.substitute(old, x)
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


def _max_of_runs(x: torch.Tensor, runs: tuple[int, ...]) -> torch.Tensor:
    """Pool each run of neighbours. As rows of one image, they need no stride and no batch."""
    batch, channels, _ = x.shape
    for run in runs:
        image = channels_first(channels_last(x).reshape(1, -1, run, channels))
        pooled = functional.max_pool2d(image, (1, run), stride=(1, 1))
        x = channels_first(channels_last(pooled).reshape(batch, -1, channels))
    return x


def _mean_of_runs(x: torch.Tensor, run: int) -> torch.Tensor:
    return x.mean(-1, keepdim=True) if run == x.shape[-1] else x.unflatten(-1, (-1, run)).mean(-1)
