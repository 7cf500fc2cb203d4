"""Find a decoder's cache: the writes to it, and the attention that reads it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import (
    MOVEMENTS,
    Program,
    Refusal,
    aliasing,
    arguments,
    is_static,
    is_tensor,
    normalize_axis,
    only_user,
    op_name,
    operand,
    require,
    same_shape,
    shape,
    value,
)
from et_passkit.engine.regions import evaluated
from et_passkit.passes.attention_masks import ATTENTION, Fill, MaskedSoftmax

WRITES = ("index_put", "index_copy", "copy")
HIDDEN = -1e9
"""A score that is pushed down this far has no weight beside any real one."""

_REPEATS = MOVEMENTS | {"expand", "repeat", "repeat_interleave", "to", "mT"}
_PRODUCTS = ("matmul", "bmm")


@dataclass(frozen=True)
class CacheWrite:
    """``rows`` replace ``count`` of a buffer's ``slots``, along ``axis``.

    Attributes:
        place: A vector of indices, or the first of consecutive ones as a number.
        wraps: A negative index counts from the end, and is no error.
    """

    node: Node
    cache: Node
    axis: int
    slots: int
    rows: Node
    count: Any
    place: Node | int
    wraps: bool

    @classmethod
    def at(cls, node: Node) -> CacheWrite | None:
        if op_name(node) not in WRITES or not aliasing.written(node):
            return None
        args, target = arguments(node), _whole(operand(node))
        if op_name(node) == "index_copy":
            axis, place, rows = args["dim"], args["index"], args["source"]
        elif op_name(node) == "index_put":
            *skipped, place = args["indices"]
            axis, rows = len(skipped), args["values"]
            if any(skipped) or args["accumulate"] or value(place).dtype == torch.bool:
                return None
        elif op_name(target) in ("slice", "narrow") and arguments(target).get("step", 1) == 1:
            part, rows = arguments(target), args["src"]
            axis, place, target = part["dim"], part["start"] or 0, _whole(operand(target))
            if not same_shape(shape(rows), shape(node)) or is_tensor(place):
                return None
        else:
            return None
        sizes = list(shape(target))
        if aliasing.viewed(target) or not is_static(*sizes):
            return None
        given = [1] * (len(sizes) - len(shape(rows))) + list(shape(rows))  # Indexing drops those.
        slots, sizes[axis] = sizes[axis], given[axis]
        is_vector = not is_tensor(place) or same_shape(shape(place), [given[axis]])
        if not (is_vector and same_shape(given, sizes)):
            return None
        axis, wraps = normalize_axis(axis, len(sizes)), op_name(node) != "index_copy"
        return cls(node, target, axis, slots, rows, given[axis], place, wraps)

    @classmethod
    def to(cls, cache: Node) -> CacheWrite | None:
        """The one write that a call makes to a buffer."""
        writes = list(aliasing.writes_to(aliasing.views(cache)))
        return cls.at(writes[0]) if len(writes) == 1 else None

    def at_full_rank(self, rows: Tensor) -> Tensor:
        return rows[(None,) * (len(shape(self.node)) - rows.dim())]

    @staticmethod
    def indices(place: Any, count: Any) -> Tensor:
        """From the values of ``place`` and ``count``."""
        return place if isinstance(place, Tensor) else torch.arange(count) + place


def cache_writes(program: Program) -> list[CacheWrite]:
    """Those to buffers that an attention reads."""
    found = (Attention.at(node, program) for node in program.find({ATTENTION, *_PRODUCTS}))
    sides = (side for one in found if one for side in (one.keys, one.values))
    caches = dict.fromkeys(filter(None, (cache_behind(side, program) for side in sides)))
    return [write for cache in caches if (write := CacheWrite.to(cache))]


def cache_behind(node: Node, program: Program) -> Node | None:
    """The buffer of which a node is a rearrangement, if a call writes to it."""
    source = Read.source_of(node)
    source = aliasing.bases(source)[0] if aliasing.written(source) else source
    return source if program.state_name(source) in program.mutated else None


@dataclass(frozen=True)
class Mask:
    """Booleans that hide a key where they are ``hides_where``, or floats that are added.

    Attributes:
        averages: A query that may see no key gets the mean of all values, and not zeros.
    """

    node: Node
    hides_where: bool = False
    averages: bool = False

    def bias(self, mask: Tensor) -> Tensor:
        """What is in effect added to the scores."""
        if mask.dtype != torch.bool:
            return mask
        depth = torch.finfo(torch.float32).min if self.averages else -torch.inf
        return torch.where(mask, *((depth, 0.0) if self.hides_where else (0.0, depth)))


@dataclass(frozen=True)
class Attention:
    """``softmax(query @ keys.mT * scale + mask) @ values``, in one operator or written out.

    Attributes:
        keys: Transposed if the attention is written out.
        region: Its nodes, of which the last gives the result.
    """

    query: Node
    keys: Node
    values: Node
    scale: float | None
    mask: Mask | None
    region: tuple[Node, ...]

    @classmethod
    def at(cls, node: Node, program: Program) -> Attention | None:
        """``node`` gives the result."""
        args = arguments(node)
        if op_name(node) == ATTENTION:
            if args["dropout_p"] or args["is_causal"]:
                return None
            mask = args["attn_mask"] and Mask(args["attn_mask"])
            return cls(args["query"], args["key"], args["value"], args["scale"], mask, (node,))
        if op_name(node) not in _PRODUCTS:
            return None
        region = [node]
        while _passes_through(weights := operand(region[0])) and only_user(weights):
            region.insert(0, weights)
        if op_name(weights) != "softmax" or not only_user(weights):
            return None
        softmax = MaskedSoftmax.at(weights, program)
        region[:0], scores, scale = softmax.region, softmax.source, 1.0
        while only_user(scores) and (factor := _factor(scores, program)) is not None:
            region.insert(0, scores)
            scores, scale = operand(scores), scale * factor
        is_product = op_name(scores) in _PRODUCTS and only_user(scores)
        is_alike = all(same_shape(shape(part), shape(scores)) for part in region[:-1])
        if not (is_product and is_alike) or softmax.dim != -1 or len(softmax.steps) > 1:
            return None
        step: Any = next(iter(softmax.steps), None)
        if isinstance(step, Fill) and step.value > HIDDEN:
            return None
        if isinstance(step, Fill):
            mask = Mask(step.condition, step.hides_where, averages=math.isfinite(step.value))
        else:
            mask = step and Mask(step)
        operands = operand(scores), operand(scores, 1), operand(node, 1)
        return cls(*operands, scale, mask, (scores, *region))

    @property
    def result(self) -> Node:
        return self.region[-1]


@dataclass(frozen=True)
class Read:
    """All of a tensor, with each of its heads repeated for a group of query heads.

    Attributes:
        steps: The nodes that rearrange it.
        axis: That of its slots: 2 behind the heads, or 1 before them.
    """

    steps: tuple[Node, ...]
    axis: int
    heads: int

    @classmethod
    def of(cls, node: Node, is_transposed: bool = False) -> Read:
        last = node
        node, *steps = _rearrangement(last)
        require(
            is_tensor(node) and len(shape(node)) == len(shape(last)) == 4, "it is not of rank 4"
        )
        require(is_static(*shape(node)), "the number of its keys is dynamic")
        dtypes = {value(part).dtype for part in (node, *filter(is_tensor, steps))}
        require(dtypes == {torch.float32}, "it is not in float32")
        places = torch.arange(value(node).numel(), dtype=torch.int32).view(shape(node))
        found = places
        for step in (step for step in steps if op_name(step) != "to"):
            found = evaluated([step], {step.all_input_nodes[0]: found}, {})[step]
        found = found.mT if is_transposed else found
        for axis in (2, 1):
            heads = places.transpose(1, 2) if axis == 1 else places
            groups = max(found.shape[1] // heads.shape[1], 1)
            if torch.equal(found, heads.repeat_interleave(groups, 1)):
                return cls(tuple(steps), axis, heads.shape[1])
        raise Refusal("its keys and values are not whole heads, each repeated for its group")

    @staticmethod
    def source_of(node: Node) -> Node:
        return _rearrangement(node)[0]


def _rearrangement(node: Node) -> list[Node]:
    """A value, and the nodes that only move and repeat it, up to ``node``."""
    chain = [node]
    while op_name(chain[0]) in _REPEATS and len(chain[0].all_input_nodes) == 1:
        chain.insert(0, chain[0].all_input_nodes[0])
    return chain


def _whole(node: Node) -> Node:
    """What a node is a view of, if that leaves out nothing."""
    while op_name(node) in ("slice", "alias") and same_shape(shape(node), shape(operand(node))):
        node = operand(node)
    return node


def _passes_through(node: Node) -> bool:
    if op_name(node) == "dropout":
        return not arguments(node)["train"]
    return op_name(node) in ("to", "type_as") and value(node).dtype == value(operand(node)).dtype


def _factor(node: Node, program: Program) -> float | None:
    """The number by which a node multiplies its first operand."""
    if op_name(node) not in ("mul", "div") or arguments(node).get("rounding_mode"):
        return None
    other = arguments(node)["other"]
    if isinstance(other, Node):
        other = program.constant(other)
    if other is None or torch.as_tensor(other).numel() != 1 or not float(other):
        return None
    return float(other) if op_name(node) == "mul" else 1 / float(other)
