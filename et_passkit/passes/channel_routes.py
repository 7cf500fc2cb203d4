"""Follow shuffled channels to the layers that read them, for ``core.fold_channel_shuffle``."""

from __future__ import annotations

import heapq
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from et_passkit.engine import (
    Channelwise,
    Convolution,
    Editor,
    Movement,
    Program,
    Refusal,
    aliasing,
    arguments,
    float_weight,
    is_static,
    is_tensor,
    movements_into,
    moves_data,
    normalize_axis,
    op_name,
    operand,
    require,
    shape,
    users,
)

aten = torch.ops.aten
# Each piece is a slice that is copied at run time. The limit is a guess at where that costs as much
# as the shuffle; ShuffleNet's longest stage, of eight blocks, stays within it.
_MOST_PIECES = 16
_LONGEST_SHUFFLE = 8  # Nodes: twice the view, transpose, contiguous and view of torchvision's.


class Place(NamedTuple):
    """Where a channel lies once nothing is shuffled: a computed tensor, and an index in it."""

    holder: Node
    channel: int


Places = tuple[Place, ...]


@dataclass(frozen=True)
class Shuffle:
    """``result[:, k]`` is ``source[:, order[k]]``."""

    movement: Movement
    order: tuple[int, ...]

    @classmethod
    def ending_at(cls, node: Node) -> Shuffle | None:
        if not is_tensor(node) or len(shape(node)) < 2 or not is_static(shape(node)[1]):
            return None
        for movement in movements_into(node):
            if order := movement.channel_order():
                return None if list(order) == sorted(order) else cls(movement, order)
        return None


class Routes:
    """Where each channel of each value after a shuffle lies. Making one may raise a refusal.

    Shuffles, splits and concatenations only rename channels. A channelwise operator works in the
    order in which they lie and passes that on. A convolution or linear layer ends the route.
    """

    def __init__(self, shuffle: Shuffle, program: Program) -> None:
        self._program = program
        self._places: dict[Node, Any] = {}  # A split has a list of `Places`.
        self._renamers: list[Node] = []
        self._readers: dict[Node, Channelwise | None] = {}
        self._gathered: dict[Places, Node] = {}
        self._built: dict[Node, Node] = {}

        # Start at the concatenations before the shuffle, so that they need not be copied.
        for node in _concatenations(shuffle.movement):
            self._rename(node)
        pending = sorted(users(self._shuffle(shuffle)))
        while pending:
            node = heapq.heappop(pending)
            if node not in self._renamers and node not in self._readers:
                reached = self._follow(node)
                for user in users(reached) if reached in self._places else ():
                    heapq.heappush(pending, user)

    def rebuild(self, edit: Editor) -> None:
        for node, channelwise in sorted(self._readers.items()):
            here = edit.before(node)
            order = _order(self._places_of(_read_by(node, channelwise)))
            if channelwise:
                operands = {k: self._gather(n, here) for k, n in channelwise.operands.items()}
                self._built[node] = channelwise.reorder(here, order, **operands)
                continue
            args = arguments(node)
            weight = float_weight(args["weight"], edit.program)
            weight = weight.index_select(0 if _is_transposed(node) else 1, torch.tensor(order))
            changes = {"input": self._gather(args["input"], here)}
            rebuilt = here.call_like(
                node, **changes, weight=here.constant(weight, "weight", [args["weight"]])
            )
            self._built[node] = here.strided_like(rebuilt, node)
            here.replace(node, self._built[node])
        for node in sorted({*self._readers, *self._renamers}, reverse=True):
            edit.erase(node)

    def _follow(self, node: Node) -> Node:
        """Take in one user of a routed value. Gives the last node that this accounts for."""
        if shuffle := _shuffle_starting_at(node):
            shuffle.movement.require_replaceable(self._program)
            return self._shuffle(shuffle)
        if _renames(node):
            self._rename(node)
            return node
        channelwise = None if _absorbs(node) else Channelwise.at(node, self._program)
        if channelwise is None and not _absorbs(node):
            reader = "the output" if node.op == "output" else node.name
            raise Refusal(f"{reader} needs the channels in their order")
        operands = [*channelwise.operands.values()] if channelwise else [_read_by(node, None)]
        routed = {source for source in node.all_input_nodes if source in self._places}
        require(routed <= {*operands}, f"{node.name} does not read them as channels")
        orders = {_order(self._places_of(source)) for source in operands}
        require(len(orders) == 1, f"the operands of {node.name} would differ in order")
        pieces = max(len(_pieces(self._places_of(source))) for source in operands)
        require(pieces <= _MOST_PIECES, f"{node.name} would read {pieces} separate pieces")
        if channelwise:
            require({*aliasing.written(node)} <= {*self._readers}, f"{node.name} works in place")
            position = {channel: k for k, channel in enumerate(orders.pop())}
            self._places[node] = tuple(Place(node, position[k]) for k in range(len(position)))
        else:
            float_weight(arguments(node)["weight"], self._program)
        self._readers[node] = channelwise
        return node

    def _shuffle(self, shuffle: Shuffle) -> Node:
        movement = shuffle.movement
        self._require_unchanged(movement.result, [movement.source])
        places = self._places_of(movement.source)
        self._places[movement.result] = tuple(places[k] for k in shuffle.order)
        self._renamers += movement.nodes
        return movement.result

    def _rename(self, node: Node) -> None:
        """Run a split, slice or concatenation on channel numbers."""
        self._require_unchanged(node, node.all_input_nodes)
        self._renamers.append(node)
        if op_name(node) == "getitem":
            self._places[node] = self._places[operand(node)][node.args[1]]
            return
        known: list[Place] = []

        def numbered(source: Node) -> torch.Tensor:
            start = len(known)
            known.extend(self._places_of(source))
            return torch.arange(start, len(known)).view(1, -1, *[1] * (len(shape(source)) - 2))

        def named(numbers: torch.Tensor) -> Places:
            require(numbers.numel(), f"{node.name} has an empty result")
            return tuple(known[k] for k in numbers.flatten().tolist())

        args, kwargs = map_arg((node.args, node.kwargs), numbered)
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        self._places[node] = named(result) if is_tensor(node) else list(map(named, result))

    def _require_unchanged(self, node: Node, sources: list[Node]) -> None:
        written = (self._program.is_written(source, after=node) for source in (node, *sources))
        require(not any(written), f"the value of {node.name} is changed in place later")

    def _places_of(self, node: Node) -> Places:
        return self._places.get(node) or tuple(Place(node, k) for k in range(shape(node)[1]))

    def _gather(self, node: Node, edit: Editor) -> Node:
        """A tensor with the node's channels, in the order in which they lie."""
        places = tuple(sorted(self._places_of(node)))
        if places not in self._gathered:
            parts = []
            for old, start, end in _pieces(places):
                holder = self._built.get(old, old)
                whole = end - start == shape(holder)[1]
                parts.append(
                    holder if whole else edit.call(aten.slice.Tensor, holder, 1, start, end)
                )
            joined = edit.call(aten.cat.default, parts, 1) if len(parts) > 1 else parts[0]
            self._gathered[places] = edit.strided_like(joined, node)
        return self._gathered[places]


def _order(places: Places) -> tuple[int, ...]:
    """The channel numbers of a value, in the order in which they lie."""
    return tuple(sorted(range(len(places)), key=places.__getitem__))


def _pieces(places: Places) -> list[tuple[Node, int, int]]:
    """The holder, start and end of each run of neighbours."""
    runs = itertools.groupby(
        enumerate(sorted(places)), lambda p: (p[1].holder, p[1].channel - p[0])
    )
    members = ([place for _, place in run] for _, run in runs)
    return [(run[0].holder, run[0].channel, run[-1].channel + 1) for run in members]


def _read_by(node: Node, channelwise: Channelwise | None) -> Node:
    return next(iter(channelwise.operands.values())) if channelwise else arguments(node)["input"]


def _absorbs(node: Node) -> bool:
    if conv := Convolution.at(node):
        return conv.groups == 1
    return op_name(node) == "linear" and len(shape(node)) == len(shape(operand(node))) == 2


def _is_transposed(node: Node) -> bool:
    conv = Convolution.at(node)
    return conv is not None and conv.transposed


def _renames(node: Node) -> bool:
    name, args = op_name(node), arguments(node)
    if name not in ("cat", "split", "slice", "narrow"):
        return name == "getitem" and op_name(operand(node)) == "split"
    shapes = [shape(source) for source in node.all_input_nodes if is_tensor(source)]
    plain = all(len(sizes) > 1 and is_static(sizes[1]) for sizes in shapes)
    literal = len(shapes) == len(node.all_input_nodes) and (name == "cat" or len(shapes) == 1)
    return (
        literal and plain and normalize_axis(args["dim"], len(shapes[0])) == 1 and _one_dtype(node)
    )


def _one_dtype(node: Node) -> bool:
    return len({source.meta["val"].dtype for source in node.all_input_nodes}) == 1


def _concatenations(movement: Movement) -> list[Node]:
    """The concatenation that only feeds a shuffle, if there is one."""
    source = movement.source
    private = set(users(source)) <= set(movement.nodes)
    return [source] if op_name(source) == "cat" and private and _renames(source) else []


def _shuffle_starting_at(first: Node) -> Shuffle | None:
    node = first
    for _ in range(_LONGEST_SHUFFLE):
        if not moves_data(node) or not users(node):
            return None
        if shuffle := Shuffle.ending_at(node):
            return shuffle if shuffle.movement.nodes[0] is first else None
        node = users(node)[0]
    return None
