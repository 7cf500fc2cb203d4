"""``xnnpack.fuse_attention``"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.builtin.xnnpack.llm_kernels import llama
from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    is_static,
    op_name,
    operand,
    require,
    same_shape,
    same_size,
    shape,
    users,
    value,
)
from et_passkit.engine.values import limits_of
from et_passkit.passes.attention_masks import ATTENTION
from et_passkit.passes.caches import HIDDEN, Attention, CacheWrite, Mask, Read, cache_behind
from et_passkit.passes.positions import causal_from, consecutive_from

aten = torch.ops.aten
_LOWEST = torch.finfo(torch.float32).min


@dataclass(frozen=True)
class Cached:
    """An attention, with how it reads and how the call writes its keys, and then its values."""

    attention: Attention
    reads: tuple[Read, ...]
    writes: tuple[CacheWrite, ...]
    caches: tuple[Node, ...]

    @property
    def folded(self) -> int:
        """The kernels want slots before heads. Heads that lie before them count as a batch, so
        the cache keeps its bytes, and each head's keys stay side by side.
        """
        return self.reads[0].heads if self.reads[0].axis == 2 else 1

    def for_kernel(self, x: Tensor) -> Tensor:
        """From (batch, heads, rows, depth)."""
        batch, heads, _, depth = x.shape
        batch, heads = batch * self.folded, heads // self.folded
        if heads == 1 or same_size(x.shape[2], 1):
            return x.reshape(batch, -1, heads, depth).contiguous()
        return x.reshape(batch, heads, -1, depth).transpose(1, 2).contiguous()

    def in_groups(self, query: Tensor) -> Tensor:
        """The queries of a group become rows of one head, so that its keys are read once."""
        batch, _, _, depth = query.shape
        return self.for_kernel(query.reshape(batch, self.reads[0].heads, -1, depth))

    def from_kernel(self, y: Tensor) -> Tensor:
        batch, heads, _, depth = shape(self.attention.query)
        is_in_order = y.shape[2] == 1 or same_size(y.shape[1], 1)
        return (y if is_in_order else y.transpose(1, 2)).reshape(batch, heads, -1, depth)


class FuseAttention(Rewrite[Cached]):
    """The cache is written in place, and only the slots in use are read, once for each group.

        keys[:, :, positions] = k; values[:, :, positions] = v
        attention(q, repeat(keys), repeat(values), mask)
            ->  update_cache(k, keys); update_cache(v, values); custom_sdpa(q, keys, values)

    The kernel needs no mask where the positions are consecutive and the mask is causal. Any other
    mask is given to it, cut after the last slot that it shows.

    Spellings:
        The writes: One to each of two float32 buffers, by indexing, ``index_copy_`` or a copy into
            a slice. The heads may lie before the slots or after them.
        Grouped heads: Any reshapes and repeats, or ``enable_gqa``.
        The attention: ``scaled_dot_product_attention`` over all slots; or a product, a scale, one
            mask, a softmax and a product.
        The mask: Booleans or floats that all heads share.
    """

    anchors = (ATTENTION, "matmul")
    verb = "fused"

    def __init__(self) -> None:
        self._shared: dict[Hashable, Any] = {}

    def match(self, node: Node, program: Program) -> Cached | None:
        if (attention := Attention.at(node, program)) is None:
            values = arguments(node).get("value") or operand(node, 1)
            is_last = op_name(node) == ATTENTION or _follows_softmax(operand(node))
            reason = "its scores get more than a scale and a mask"
            require(not (is_last and cache_behind(values, program)), reason)
            return None
        caches = [cache_behind(side, program) for side in (attention.keys, attention.values)]
        if None in caches:
            return self._of_memory(attention, program)
        reads = Read.of(attention.keys, len(attention.region) > 1), Read.of(attention.values)
        writes = [write for cache in caches if cache and (write := CacheWrite.to(cache))]
        require(len(writes) == 2, "a cache is not written once, at a vector of positions")
        return Cached(attention, reads, tuple(writes), tuple(write.cache for write in writes))

    def _of_memory(self, attention: Attention, program: Program) -> Cached | None:
        """A decoder's attention to what an encoder has given it, which the call does not write."""
        sources = [Read.source_of(side) for side in (attention.keys, attention.values)]
        is_given = attention.mask is None and all(node.op != "call_function" for node in sources)
        if not (is_given and program.find({"llama.custom_sdpa"})):
            return None
        reads = Read.of(attention.keys, len(attention.region) > 1), Read.of(attention.values)
        return Cached(attention, reads, (), tuple(sources))

    def check(self, found: Cached, program: Program) -> None:
        (keys, values), attention, axis = found.caches, found.attention, found.reads[0].axis
        require(keys is not values, "one buffer has both keys and values")
        is_alike = same_shape(shape(keys), shape(values)) and found.reads[1].axis == axis
        require(is_alike, "the caches differ in shape")
        require(all(value(cache).is_contiguous() for cache in found.caches), "it is not row-major")
        for read, write in zip(found.reads, found.writes, strict=False):
            require(write.axis == axis, "the write is not along the keys")
            require(write.node < (*read.steps, attention.region[0])[0], "it reads before the write")
            require(value(write.rows).dtype == torch.float32, "it is not in float32")
        batch, _, _, depth = shape(keys)
        sizes = shape(attention.query)
        is_plain = len(sizes) == 4 and is_static(sizes[1]) and sizes[1] % found.reads[0].heads == 0
        require(is_plain and same_shape(sizes[::3], (batch, depth)), "its query is broadcast")
        require(same_shape(sizes, shape(attention.result)), "its query is broadcast")
        operands = [attention.query, *(step for read in found.reads for step in read.steps)]
        if mask := attention.mask:
            outer = shape(mask.node)[:-2]
            is_shared = all(same_size(size, 1) for size in outer)
            require(is_shared, "its mask differs among heads or samples")
            require(same_shape(shape(mask.node)[-1:], [shape(keys)[axis]]), "its mask is broadcast")
            operands.append(mask.node)
        if not found.writes:
            most = limits_of(sizes[2], program)[1]
            require(most and most <= shape(keys)[axis], "it may have more queries than keys")
        for node in operands:
            require(not program.is_written(node), f"{node.name} is changed in place")

    def replace(self, found: Cached, edit: Editor) -> None:
        attention = found.attention
        position = self._position(found, edit.program) if found.writes else None
        caches = [self._write(found, write, position, edit) for write in found.writes]
        if not found.writes:
            result, gate = _unmasked(found, edit), None
        elif position:
            start, gate = self._shared[_start_and_gate, (position, found.writes[0].slots)]
            result = self._causal(found, caches, start, edit)
        else:
            result, gate = self._masked(found, caches, edit)
        result = edit.emit(found.from_kernel, result)
        result = edit.emit(torch.mul, result, gate) if gate else result
        edit.substitute(attention.result, result, attention.region)

    def _position(self, found: Cached, program: Program) -> Node | None:
        """The input or buffer from which both writes and a causal mask follow."""
        (keys, values), mask = found.writes, found.attention.mask
        counts = keys.count, values.count, shape(found.attention.query)[2]
        if mask is None or keys.wraps != values.wraps or not same_shape(counts[1:], counts[:2]):
            return None
        formulas = [
            *(self._once((w.place, w.slots), consecutive_from, w, program) for w in found.writes),
            self._once((mask, keys.wraps), causal_from, mask, keys, program),
        ]
        positions = {formula and formula.position for formula in formulas}
        return positions.pop() if len(positions) == 1 else None

    def _write(self, found: Cached, write: CacheWrite, position: Node | None, edit: Editor) -> Node:
        """Gives the cache, as the kernels take it."""
        here, (batch, *_, depth) = edit.before(write.node), shape(write.cache)
        arranged = found.for_kernel if write.axis == 2 else Tensor.contiguous
        rows = here.emit(lambda x: arranged(write.at_full_rank(x)), write.rows)
        if position:
            start, _ = self._once((position, write.slots), _start_and_gate, write, here)
            operator, place = llama.update_cache.default, [start]
        else:
            key = write.place, str(write.count), write.slots, write.wraps, shape(rows)[0]
            indices = self._once(key, _indices_for_each, write, rows, here)
            operator, place = llama.update_cache_with_indices.default, [0, indices]
        heads = found.reads[0].heads // found.folded
        cache = edit.reshape_state(write.cache, [batch * found.folded, write.slots, heads, depth])
        here.call(operator, rows, cache, *place)
        target = write.node.all_input_nodes[0]
        for reader in users(write.node):
            reader.replace_input_with(write.node, target)
        edit.erase(write.node)
        return cache

    def _causal(self, found: Cached, caches: list[Node], start: Node, edit: Editor) -> Node:
        """One token sees all slots so far. Then its queries need no mask, and can be grouped."""
        query, scale = found.attention.query, found.attention.scale
        if is_causal := not same_size(shape(query)[2], 1):
            query = edit.emit(found.for_kernel, query)
        else:
            groups = shape(query)[1] // found.reads[0].heads
            query = edit.emit(found.in_groups, query)
            start = self._once((start, groups), Editor.difference, edit, start, groups - 1)
        operands = query, *caches, start, None, 0.0, is_causal, scale
        return edit.call(llama.custom_sdpa.default, *operands)

    def _masked(self, found: Cached, caches: list[Node], edit: Editor) -> tuple[Node, Node | None]:
        attention, heads, slots = found.attention, found.reads[0].heads, found.writes[0].slots
        _, queries, rows, _ = shape(attention.query)
        mask = attention.mask or Mask(edit.constant(torch.ones(slots, dtype=torch.bool), "mask"))
        key = mask, queries // heads, str(rows)
        used, bias, gate = self._once(key, _narrowed, mask, attention.query, key[1], edit)
        query = edit.emit(found.in_groups, attention.query)
        caches = [edit.call(aten.slice.Tensor, cache, 1, 0, used) for cache in caches]
        operands = query, *caches, 0, bias, 0.0, False, attention.scale
        return edit.call(llama.custom_sdpa.default, *operands), gate

    def _once(self, key: Hashable, make: Callable[..., Any], *arguments: Any) -> Any:
        """All layers share what follows from the positions."""
        if (make, key) not in self._shared:
            self._shared[make, key] = make(*arguments)
        return self._shared[make, key]


def _follows_softmax(node: Node) -> bool:
    while op_name(node) in ("to", "dropout", "type_as"):
        node = operand(node)
    return op_name(node) == "softmax"


def _unmasked(found: Cached, edit: Editor) -> Node:
    """Without a mask, the kernel reads as many keys as the start and the queries add up to."""
    axis, attention = found.reads[0].axis, found.attention
    caches = [cache if axis == 1 else edit.emit(found.for_kernel, cache) for cache in found.caches]
    query = edit.emit(found.for_kernel, attention.query)
    start = edit.difference(shape(found.caches[0])[axis], edit.size(attention.query, 2))
    operands = query, *caches, start, None, 0.0, False, attention.scale
    return edit.call(llama.custom_sdpa.default, *operands)


def _indices(write: CacheWrite, edit: Editor) -> Node:
    """Looked up, so that a wrong one stays an error. The kernel would write outside the cache."""
    indices = edit.emit(
        lambda place, rows: write.indices(place, write.at_full_rank(rows).shape[write.axis]),
        *(write.place, write.rows),
    )
    slots = torch.arange(write.slots)
    if write.wraps:
        return edit.emit(lambda own: slots[own], indices)
    return edit.emit(lambda own: slots.index_select(0, own.long()), indices)


def _indices_for_each(write: CacheWrite, rows: Node, edit: Editor) -> Node:
    return edit.emit(lambda own: own.repeat(shape(rows)[0], 1), _indices(write, edit))


def _start_and_gate(write: CacheWrite, edit: Editor) -> tuple[Node, Node | None]:
    """The gate is zero for a negative position, whose query sees nothing."""
    first = edit.emit(lambda indices: indices[0], _indices(write, edit))
    start = edit.number(first, 0, write.slots - 1, write.count)
    if not write.wraps:
        return start, None
    return start, edit.emit(lambda place: (write.indices(place, 1) >= 0).float(), write.place)


def _narrowed(mask: Mask, query: Node, groups: int, edit: Editor) -> tuple[Node, Node, Node]:
    """How many slots count, the bias of those, and zero for each query that sees none.

    The kernel would give NaN for such a query.
    """
    slots = shape(mask.node)[-1]
    counts = torch.arange(1, slots + 1)
    is_boolean = value(mask.node).dtype == torch.bool and not mask.averages

    def in_use(given: Tensor) -> tuple[Tensor, Tensor]:
        given = given.reshape(-1, slots)
        if is_boolean:
            shown = given = given.logical_not() if mask.hides_where else given
        else:
            given = mask.bias(given)
            shown = given >= given.amax(1, keepdim=True) + HIDDEN / 2
        return given, (shown.any(0) * counts).max().clamp(min=1)

    def for_groups(given: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        bias = torch.where(given, 0.0, _LOWEST) if is_boolean else given.clamp(min=_LOWEST)
        shown = given if is_boolean else given > -torch.inf
        rows = bias.expand(query.shape[2], -1).repeat(groups, 1)
        return rows, shown.any(1, keepdim=True).float()

    whole, count = edit.emit(in_use, mask.node)
    used = edit.number(count, 1, slots)
    bias, gate = edit.emit(for_groups, edit.call(aten.slice.Tensor, whole, 1, 0, used), query)
    return used, bias, gate
