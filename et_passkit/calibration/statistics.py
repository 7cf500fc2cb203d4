"""What can be gathered at a node, batch by batch, in memory that does not grow with the data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.data.streams import has_state
from et_passkit.engine.forks import weight_nodes
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import arguments, op_name
from et_passkit.engine.program import Program
from et_passkit.quantization.unrounded import unrounded

_MOST_ROWS = 1024  # Of one batch, for a Gram matrix. Neighbouring pixels say much the same.


class Statistic(ABC):
    """It sees what the float model computes: no rounding, and the weights as they were trained."""

    @abstractmethod
    def add(self, node: Node, operands: Mapping[Node, Any], result: Any) -> None:
        """Take in one value of a node. Clone what you keep, since the model may write to it."""


@dataclass
class Ranges(Statistic):
    """The ``low`` and ``high`` ends, for each index along ``axis``, or of the whole."""

    axis: int | None = None
    low: Tensor = field(default_factory=lambda: torch.tensor(torch.inf))
    high: Tensor = field(default_factory=lambda: torch.tensor(-torch.inf))

    def add(self, node: Node, operands: Mapping[Node, Any], result: Any) -> None:
        if result.numel():
            low, high = _by_channel(result, self.axis).aminmax(dim=-1)
            self.low, self.high = self.low.minimum(low), self.high.maximum(high)


@dataclass
class Means(Statistic):
    """The ``mean``, for each index along ``axis``, or of the whole."""

    axis: int | None = None
    mean: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))
    count: int = 0

    def add(self, node: Node, operands: Mapping[Node, Any], result: Any) -> None:
        values = _by_channel(result, self.axis).double()
        self.count += values.shape[-1]
        self.mean = self.mean + (values - self.mean[..., None]).sum(-1) / max(self.count, 1)


class Histogram(Statistic):
    """The ``counts`` of finite values in equal bins from ``-limit`` to ``limit``.

    The limit is the least power of two that holds them, so the order of batches does not matter.
    ``zeros`` counts the values that are exactly zero, which are also in their bin.
    """

    def __init__(self, bins: int = 2048) -> None:
        self.counts, self.limit = torch.zeros(bins, dtype=torch.int64), 2.0**-24
        self.zeros = 0

    def add(self, node: Node, operands: Mapping[Node, Any], result: Any) -> None:
        values, bins = result.flatten().float(), len(self.counts)
        if not values.sum().isfinite():
            values = values[values.isfinite()]
        largest = float(values.abs().max()) if values.numel() else 0.0
        while largest >= self.limit:
            halved = (2 * torch.arange(bins) + 1 + bins) // 4
            self.counts = torch.zeros_like(self.counts).index_add_(0, halved, self.counts)
            self.limit *= 2
        places = (values * (bins / 2 / self.limit)).add_(bins % 2 / 2).floor_().int() + bins // 2
        self.counts += places.clamp_(max=bins - 1).bincount(minlength=bins)
        self.zeros += len(values) - int(values.count_nonzero())


@dataclass
class Gram(Statistic):
    """At a linear layer or a 1-D or 2-D convolution: how the inputs of one output go together.

    Attributes:
        matrix: The sum of their outer products over ``rows`` outputs, for each group of channels.
    """

    matrix: Tensor | None = None
    rows: int = 0

    def add(self, node: Node, operands: Mapping[Node, Any], result: Any) -> None:
        if (rows := _rows(node, operands)) is not None:
            if self.matrix is None:
                self.matrix = rows.new_zeros(len(rows), *[rows.shape[-1]] * 2)
            rows = self.weighed(rows)
            self.matrix.baddbmm_(rows.mT, rows)
            self.rows += rows.shape[1]

    def weighed(self, rows: Tensor) -> Tensor:
        """Override it to let some rows count for more than others."""
        return rows


@dataclass
class Watch:
    """One pass's statistics by node. An ``error`` in one of them ends that pass's watch alone."""

    seen: Mapping[Node, Any]
    learns_from: Callable[[int], bool] = lambda batch: True
    error: Exception | None = None

    def add(self, node: Node, operands: Mapping[Node, Any], result: Any) -> None:
        try:
            for statistic in filter(None, pytree.tree_leaves(self.seen[node])):
                statistic.add(node, operands, result)
        except Exception as error:
            self.error = error


def gather(
    program: Program,
    watches: Sequence[Watch],
    batches: Iterable[Any],
    floats: Mapping[str, Tensor],
) -> None:
    """Fill all statistics in one run over the batches. Raises `CannotRun`."""
    active: list[Watch] = []

    def show(node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
        for watch in (watch for watch in active if node in watch.seen and not watch.error):
            watch.add(node, operands, result)
        return result

    run = unrounded(program, floats, show)
    stored = [(n, floats.get(str(n.target), program.stored(n))) for n in weight_nodes(program)]
    is_stream = has_state(program, {})
    for index, batch in enumerate(batches):
        active[:] = (watch for watch in watches if watch.learns_from(index))
        if active or is_stream:  # State moves with every frame.
            inputs = pytree.tree_leaves(batch)
            with torch.no_grad():
                for node, item in (*stored, *zip(program.user_inputs(), inputs, strict=True)):
                    show(node, {}, item)
            run(inputs)


def _by_channel(values: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return values.flatten()
    return values.movedim(axis, 0)[..., None].flatten(1)


def _rows(layer: Node, operands: Mapping[Node, Any]) -> Tensor | None:
    """What the weights multiply, as (groups, rows, inputs)."""
    args = arguments(layer)
    x, kernel = operands[args["input"]].float(), operands[args["weight"]].shape[2:]
    if op_name(layer) == "linear":
        rows = x.reshape(1, -1, x.shape[-1])
    elif len(kernel) <= 2 and x.dim() == len(kernel) + 2:
        if isinstance(padding := args["padding"], str):  # Near enough, where the sides differ.
            spans = (max(args["dilation"]) * (size - 1) for size in kernel)
            padding = [(span + 1) // 2 * (padding == "same") for span in spans]
        settings: tuple[Any, ...] = kernel, args["dilation"], padding, args["stride"]
        if len(kernel) == 1:
            x = x.unsqueeze(2)
            settings = tuple((k, *own) for k, own in zip((1, 1, 0, 1), settings, strict=True))
        patches = functional.unfold(x, *(tuple(own) * (2 // len(own)) for own in settings))
        rows = patches.unflatten(1, (args["groups"], -1)).permute(1, 0, 3, 2).flatten(1, 2)
    else:
        return None
    if rows.shape[1] > _MOST_ROWS:
        order = torch.randperm(rows.shape[1], generator=torch.Generator().manual_seed(0))
        rows = rows[:, order[:_MOST_ROWS]]
    return rows
