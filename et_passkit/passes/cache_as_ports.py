"""``core.cache_as_ports``"""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    aliasing,
    is_static,
    op_name,
    operand,
    require,
    shape,
    users,
    value,
)
from et_passkit.passes.caches import WRITES, CacheWrite, cache_writes


def caches(program: Program) -> list[Node]:
    """The buffers that become ports, before any pass runs."""
    return [write.cache for write in cache_writes(program) if is_static(write.count)]


class CacheAsPorts(Rewrite[CacheWrite]):
    """An NPU writes to no buffer. It takes the cache, and gives it back with the new rows.

    keys = clone(port); keys[:, :, positions] = k  ->  keys = where(slots == positions, k, port)
    """

    anchors = WRITES
    verb = "selected"

    def __init__(self) -> None:
        self._hits: dict[Hashable, tuple[Node, ...]] = {}

    def match(self, node: Node, program: Program) -> CacheWrite | None:
        write = CacheWrite.at(node)
        is_copy = write and op_name(write.cache) == "clone" and len(shape(write.cache)) == 4
        return (
            write if write and is_copy and operand(write.cache) in program.user_inputs() else None
        )

    def check(self, write: CacheWrite, program: Program) -> None:
        require(is_static(write.count), "the number of its rows is dynamic")
        require(
            write.axis in (1, 2) and value(write.cache).dtype == torch.float32, "it is no cache"
        )
        require(CacheWrite.to(write.cache) == write, "the cache is written twice")
        require(not program.is_written(operand(write.cache)), "its input is changed in place")
        views = set(aliasing.views(write.cache))
        on_the_way = {write.cache, write.node, *aliasing.written(write.node)}
        require(all(v > write.node for v in views - on_the_way), "a view of it is taken too early")

    def replace(self, write: CacheWrite, edit: Editor) -> None:
        slots, later = torch.arange(write.slots), torch.ones(write.count, write.count).tril(-1)
        sizes = [write.slots if axis == write.axis else 1 for axis in range(4)]

        def hits(place: Tensor | int) -> tuple[Tensor, ...]:
            """The slots that are written. With several rows, also which is the last for each."""
            found = slots[:, None] == slots[write.indices(place, write.count)]
            if write.count == 1:
                return (found.view(sizes),)
            ones = found.float()
            last = ones * (1 - ones @ later).relu()
            return (last.sum(1, keepdim=True) > 0.5).view(sizes), last

        def written(cache: Tensor, rows: Tensor, hit: Tensor, last: Tensor | None = None) -> Tensor:
            rows = write.at_full_rank(rows)
            if last is not None and write.axis == 2:
                rows = last @ rows
            elif last is not None:
                rows = (last @ rows.flatten(2)).view(cache.shape)
            return torch.where(hit, rows, cache)

        if (key := (write.place, write.slots, write.count, write.axis)) not in self._hits:
            self._hits[key] = edit.emit(hits, write.place)
        new = edit.emit(written, operand(write.cache), write.rows, *self._hits[key])
        new = edit.strided_like(new, write.cache)
        for old in (write.cache, write.node):
            for reader in (user for user in users(old) if user > write.node):
                reader.replace_input_with(old, new)
        edit.erase(write.node)
