"""Run independent lowerings on all cores."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from queue import SimpleQueue
from typing import Any

from et_passkit.accuracy.isolation import CAN_FORK, ToolError, Worker
from et_passkit.search.loop import one_by_one

_MOST_PROCESSES = 8  # Each holds a whole lowering in memory.


def in_parallel(jobs: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    """Each job's result in order, or its error. Results must be picklable."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = min(cores or 1, _MOST_PROCESSES, len(jobs)) if CAN_FORK else 1
    if count < 2:
        yield from one_by_one(jobs)
        return
    idle: SimpleQueue[Worker] = SimpleQueue()

    def ask(index: int) -> Any:
        worker = idle.get()
        try:
            return worker(index)
        except ToolError as error:
            return error
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        for _ in range(count):  # Forked from this thread, before the others start.
            idle.put(stack.enter_context(closing(Worker(lambda index: jobs[index]()))))
        yield from threads.map(ask, range(len(jobs)))
