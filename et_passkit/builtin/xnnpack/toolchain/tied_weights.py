"""Store a tensor once that both the CPU and a delegate read, such as a tied embedding and head.

The CPU's constants lie in one segment of the file, and each of a delegate's in a segment of its
own. A segment is an offset and a size, so the delegate's can lie inside the CPU's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from executorch.exir import schema

from et_passkit.builtin.xnnpack import patches

_FEWEST_BYTES = 1024
_ALIGNMENT = 16  # What XNNPACK asks of a constant.


@contextmanager
def stored_once() -> Iterator[None]:
    """Around ``to_executorch``."""
    inside: dict[int, tuple[int, int]] = {}

    def drop_copies(extract: Callable[..., None], program: Any, segments: Any, *rest: Any) -> None:
        extract(program, segments, *rest)
        inside.clear()
        if not program.constant_segment.offsets:
            return
        constants = bytes(segments[program.constant_segment.segment_index].data)
        offsets = [at for at in program.constant_segment.offsets if at % _ALIGNMENT == 0]
        for index in {entry.segment_index for entry in program.named_data}:
            data = segments[index].data
            if _FEWEST_BYTES <= len(data) <= len(constants):
                own = bytes(data)
                if found := [at for at in offsets if constants.startswith(own, at)]:
                    inside[index], segments[index].data = (found[0], len(own)), type(data)()

    def point_at_them(write: Callable[..., Any], program: Any, **options: Any) -> Any:
        for index, (offset, size) in inside.items():
            start = program.segments[program.constant_segment.segment_index].offset
            program.segments[index] = schema.DataSegment(start + offset, size)
        if inside:
            _sort_segments(program)
        return write(program, **options)

    with (
        patches.EXTRACT_NAMED_DATA.wrapped(drop_copies),
        patches.TO_FLATBUFFER.wrapped(point_at_them),
    ):
        yield


def _sort_segments(program: Any) -> None:
    """The format lists them by their offsets."""
    order = sorted(range(len(program.segments)), key=lambda index: program.segments[index].offset)
    places = {old: new for new, old in enumerate(order)}
    program.segments = [program.segments[index] for index in order]
    entries = program.constant_segment, *(program.mutable_data_segments or ()), *program.named_data
    for entry in entries:
        entry.segment_index = places[entry.segment_index]
    for delegate in (own for plan in program.execution_plan for own in plan.delegates):
        if delegate.processed.location == schema.DataLocation.SEGMENT:
            delegate.processed.index = places[delegate.processed.index]
