"""What a group of operators that only move data does to indices, however it is spelled.

The group is run on a tensor that holds its own positions. For static shapes the answer is exact.
With dynamic sizes, only operators that treat every size alike are admitted, and the answer must
agree at two unrelated sizes.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import sympy
import torch
from torch.fx import Node, map_arg

from et_passkit.engine import aliasing
from et_passkit.engine.axes import permutation_of
from et_passkit.engine.gradients import is_detach
from et_passkit.engine.ops import MOVEMENTS, arguments, is_tensor, op_name, shape, value
from et_passkit.engine.program import Program
from et_passkit.engine.quantization import QuantParams, input_qparams, output_qparams, qparams_of
from et_passkit.engine.refusals import require
from et_passkit.engine.regions import require_private
from et_passkit.engine.sizes import Binding, evaluate, example_size, expression, is_static

T = TypeVar("T")
# These two bound the search behind one node. A space-to-depth of 8 by 8 is 128 slices and a cat,
# or 387 nodes with a q/dq pair after each; a chain of views and permutes has one source a node.
_LARGEST_GROUP = 400
_MOST_SOURCES = 24
# Values for dynamic sizes. They share no factor with each other or with a block of 2, 3 or 4, so
# two different index maps cannot agree by coincidence.
_PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37)
_ENDLESS = 2**62  # Export writes the end of x[i:] as 2**63 - 1.


@dataclass(frozen=True)
class Blocks:
    """How the channels of a coarse image relate to blocks of pixels in a fine one.

    Channel ``k`` of the coarse image is channel ``order[k]`` of ``pixel_unshuffle(fine)``, taken
    with blocks of ``rows`` by ``columns``. That is, with ``c, i, j = unravel(order[k])``::

        coarse[n, k, y, x] == fine[n, c, y * rows + i, x * columns + j]
    """

    rows: int
    columns: int
    order: tuple[int, ...]

    @property
    def in_torch_order(self) -> bool:
        """Whether the channels are in the order of ``pixel_unshuffle``."""
        return self.order == tuple(range(len(self.order)))


@dataclass(frozen=True)
class Movement:
    """The ``nodes``, in graph order, that make ``result`` from the elements of ``source`` alone.

    Views, permutes, slices and ``cat``s are recognised by running them on a tensor of its own
    positions, so no spelling has to be listed.
    """

    source: Node
    nodes: tuple[Node, ...]

    @property
    def result(self) -> Node:
        """The last node."""
        return self.nodes[-1]

    @property
    def operators(self) -> list[str]:
        """The `op_name`s of the nodes that do more than copy or quantize."""
        idle = ("clone", "alias", "quantize", "dequantize", "getitem")
        return [name for name in map(op_name, self.nodes) if name not in idle]

    @property
    def is_channels_last_view(self) -> bool:
        """Whether it only reshapes an image with its channels innermost, free on an NPU."""
        permutes = [permutation_of(node) for node in self.nodes if op_name(node) == "permute"]
        spelled_so = self.operators == ["permute", "view", "permute"]
        return spelled_so and permutes == [(0, 2, 3, 1), (0, 3, 1, 2)]

    def space_to_depth(self) -> Blocks | None:
        """The blocks, if the source is the fine image and the result the coarse one."""
        if not self._could_be_blocks(self.source, self.result):
            return None
        return self._describe(_blocks)

    def depth_to_space(self) -> Blocks | None:
        """The blocks, if the source is the coarse image and the result the fine one."""
        if not self._could_be_blocks(self.result, self.source):
            return None
        return self._describe(lambda source, result: _blocks(*_inverted(source, result)))

    def channel_order(self) -> tuple[int, ...] | None:
        """``order``, if ``result[:, k]`` is ``source[:, order[k]]`` and every channel is used."""
        source, result = shape(self.source), shape(self.result)
        if len(source) < 2 or list(map(example_size, source)) != list(map(example_size, result)):
            return None
        return self._describe(_channel_order)

    def index_maps(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pairs of a source that holds its own flat positions, and the result for it.

        One pair for static shapes, two for dynamic ones, none if sizes could matter.
        """
        return [self._run(binding) for binding in self._probes()]

    def require_replaceable(self, program: Program, at: Node | None = None) -> None:
        """Refuse unless one fresh copy, made at ``at`` or the result, can stand for the group."""
        require_private(self.nodes)
        require(
            not program.is_written(self.source, after=self.nodes[0]),
            "its input is changed in place later",
        )
        if self.source in aliasing.bases(self.result) or at is not None:
            require(not program.is_written(self.result), "its result is changed in place later")
        require(self._keeps_values(), "it requantizes on the way")

    def _keeps_values(self) -> bool:
        inner: set[QuantParams | None] = {
            qparams_of(node) for node in self.nodes if _is_q_or_dq(node)
        }
        known = (input_qparams(self.source), output_qparams(self.result))
        return not inner or any(end is not None and inner == {end} for end in known)

    @staticmethod
    def _could_be_blocks(fine: Node, coarse: Node) -> bool:
        if len(shape(fine)) != 4 or len(shape(coarse)) != 4:
            return False
        few, many = example_size(shape(fine)[1]), example_size(shape(coarse)[1])
        return many > few > 0 and many % few == 0

    def _describe(self, read: Callable[[torch.Tensor, torch.Tensor], T | None]) -> T | None:
        maps = self.index_maps()
        if any(source.numel() != result.numel() or not source.numel() for source, result in maps):
            return None
        answers = {read(source, result) for source, result in maps}
        return answers.pop() if len(answers) == 1 else None

    def _probes(self) -> list[Binding]:
        sizes = [*shape(self.source)]
        sizes += [value(n) for node in self.nodes for n in node.all_input_nodes if _is_size(n)]
        dynamic = [expression(size) for size in sizes if not is_static(size)]
        if not dynamic:
            return [{}]
        symbols = sorted(set().union(*(size.free_symbols for size in dynamic)), key=str)
        if len(symbols) >= len(_PRIMES) or not all(map(_treats_sizes_alike, self.nodes)):
            return []
        steps = [arguments(node)["step"] for node in self.nodes if op_name(node) == "slice"]
        outputs = (expression(size) for n in self.nodes if is_tensor(n) for size in shape(n))
        divisors = [int(k) for size in (*dynamic, *outputs) for k in _divisors(size)]
        unit = math.lcm(*steps, *divisors)
        spatial = set().union(*(expression(size).free_symbols for size in shape(self.source)[1:]))
        return [
            {
                s: prime * (unit if s in spatial else 1)
                for s, prime in zip(symbols, primes, strict=False)
            }
            for primes in (_PRIMES, _PRIMES[1:])
        ]

    def _run(self, binding: Binding) -> tuple[torch.Tensor, torch.Tensor]:
        sizes: Any = [evaluate(size, binding) for size in shape(self.source)]
        count = math.prod(sizes)
        source = torch.arange(count, dtype=torch.int32 if count < 2**31 else torch.int64).view(
            sizes
        )
        known: dict[Node, Any] = {self.source: source}

        def read(node: Node) -> Any:
            return known[node] if node in known else evaluate(value(node), binding)

        try:
            for node in self.nodes:
                args, kwargs = map_arg((node.args, node.kwargs), read)
                known[node] = _move(node, args, kwargs)
        except RuntimeError:  # The probe's sizes break a constraint of the model.
            return source, source.new_empty(0)
        return source, known[self.result]


def movements_into(result: Node) -> Iterator[Movement]:
    """The movements that end at a node, from the shortest to the longest."""
    group: list[Node] = []
    frontier, seen, found = [_Latest(result)], {result}, 0
    while frontier and len(group) < _LARGEST_GROUP and found < _MOST_SOURCES:
        node = heapq.heappop(frontier).node
        if not moves_data(node):
            return
        group.append(node)
        for source in node.all_input_nodes:
            if source not in seen and not _is_size(source):
                seen.add(source)
                heapq.heappush(frontier, _Latest(source))
        if len(frontier) == 1 and _is_like(frontier[0].node, result):
            found += 1
            yield Movement(frontier[0].node, tuple(reversed(group)))


def moves_data(node: Node) -> bool:
    """Whether a node can be part of a `Movement`."""
    if _is_q_or_dq(node):
        return qparams_of(node) is not None
    return op_name(node) in MOVEMENTS and not aliasing.written(node) and not is_detach(node)


@dataclass(frozen=True)
class _Latest:
    node: Node

    def __lt__(self, other: _Latest) -> bool:
        return self.node > other.node


def _is_like(source: Node, result: Node) -> bool:
    return is_tensor(source) and is_tensor(result) and value(source).dtype == value(result).dtype


def _is_q_or_dq(node: Node) -> bool:
    return op_name(node) in ("quantize", "dequantize")


def _is_size(node: Node) -> bool:
    return isinstance(value(node), int | torch.SymInt)


def _move(node: Node, args: Any, kwargs: Any) -> Any:
    name = op_name(node)
    if name in ("clone", "alias", "quantize", "dequantize"):
        return args[0]
    if name == "view":
        return args[0].reshape(args[1])
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _treats_sizes_alike(node: Node) -> bool:
    """False for what depends on a dynamic size being small or large, as ``x[:4]`` does."""
    name, args = op_name(node), arguments(node)
    if name not in ("slice", "select", "narrow", "split", "unbind", "roll"):
        return True
    if name == "roll" or not is_static(shape(args["input"])[args.get("dim", 0)]):
        if name != "slice" or any(isinstance(args[key], Node) for key in ("start", "end", "step")):
            return False
        reaches_end = args["end"] is None or args["end"] >= _ENDLESS
        return reaches_end and 0 <= (args["start"] or 0) < args["step"]
    return not any(map(_is_size, node.all_input_nodes))


def _divisors(size: sympy.Expr) -> Iterator[sympy.Integer]:
    for part in sympy.preorder_traversal(size):
        if type(part).__name__ in ("FloorDiv", "CleanDiv") and part.args[1].is_Integer:
            yield part.args[1]


def _inverted(source: torch.Tensor, result: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The index map that undoes one. Positions that the result never held stay at -1."""
    positions = torch.arange(result.numel(), dtype=source.dtype)
    inverse = torch.full_like(positions, -1).index_put((result.flatten(),), positions)
    return positions.view(result.shape), inverse.view(source.shape)


def _blocks(fine: torch.Tensor, coarse: torch.Tensor) -> Blocks | None:
    batch, channels, height, width = fine.shape
    rows, columns = height // coarse.shape[2], width // coarse.shape[3]
    depth = channels * rows * columns
    if not depth or coarse.shape != (batch, depth, height / rows, width / columns):
        return None
    split = fine.view(batch, channels, height // rows, rows, width // columns, columns)
    unshuffled = split.permute(0, 1, 3, 5, 2, 4).reshape_as(coarse)
    order = _channel_order(unshuffled, coarse)
    return None if order is None else Blocks(rows, columns, order)


def _channel_order(source: torch.Tensor, result: torch.Tensor) -> tuple[int, ...] | None:
    if source.shape != result.shape:
        return None
    corners = (tensor[0].reshape(tensor.shape[1], -1)[:, 0].tolist() for tensor in (source, result))
    channel_of = {position: channel for channel, position in enumerate(next(corners))}
    order = [channel_of.pop(position, -1) for position in next(corners)]
    return tuple(order) if not channel_of and torch.equal(source[:, order], result) else None
