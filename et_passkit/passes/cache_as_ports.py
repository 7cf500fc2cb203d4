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
)
from et_passkit.passes.caches import WRITES, CacheWrite, cache_writes


def caches(program: Program) -> list[Node]:
    """The buffers that become ports, before any pass runs."""
    return [write.cache for write in cache_writes(program) if is_static(write.count)]


class CacheAsPorts(Rewrite[CacheWrite]):
    """An NPU writes to no buffer. It takes the cache, and gives it back with the new rows.

        keys = clone(port); keys[:, :, positions] = k  ->  keys = where(slots == positions, k, port)

    Only the few booleans that follow from the positions are left to the CPU.
    """

    anchors = WRITES
    verb = "selected"

    def __init__(self) -> None:
        self._hits: dict[Hashable, Node] = {}

    def match(self, node: Node, program: Program) -> CacheWrite | None:
        write = CacheWrite.at(node)
        is_copy = write and op_name(write.cache) == "clone" and len(shape(write.cache)) == 4
        return (
            write if write and is_copy and operand(write.cache) in program.user_inputs() else None
        )

    def check(self, write: CacheWrite, program: Program) -> None:
        require(is_static(write.count), "the number of its rows is dynamic")
        require(CacheWrite.to(write.cache) == write, "the cache is written twice")
        require(not program.is_written(operand(write.cache)), "its input is changed in place")
        views = set(aliasing.views(write.cache))
        on_the_way = {write.cache, write.node, *aliasing.written(write.node)}
        require(all(v > write.node for v in views - on_the_way), "a view of it is taken too early")

    def replace(self, write: CacheWrite, edit: Editor) -> None:
        def hits(place: Tensor | int) -> Tensor:
            """For each slot and each row, whether it is the last row to go there."""
            slots = torch.arange(write.slots)
            found = slots[:, None] == slots[write.indices(place, write.count)]
            if write.count == 1:
                return found
            order = torch.arange(1, write.count + 1)
            return (found * order).amax(1, keepdim=True) == order

        def written(cache: Tensor, rows: Tensor, hit: Tensor) -> Tensor:
            rows, sizes = write.at_full_rank(rows), [1] * cache.dim()
            sizes[write.axis] = write.slots
            if write.count > 1:
                rows = (hit.to(rows.dtype) @ rows.movedim(write.axis, -2)).movedim(-2, write.axis)
                hit = hit.any(1)
            return torch.where(hit.view(sizes), rows, cache)

        if (key := (write.place, write.slots, write.count)) not in self._hits:
            self._hits[key] = edit.emit(hits, write.place)
        new = edit.emit(written, operand(write.cache), write.rows, self._hits[key])
        new = edit.strided_like(new, write.cache)
        for old in (write.cache, write.node):
            for reader in (user for user in users(old) if user > write.node):
                reader.replace_input_with(old, new)
        edit.erase(write.node)
