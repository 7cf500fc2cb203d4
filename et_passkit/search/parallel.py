"""Run independent lowerings on all cores."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from queue import SimpleQueue
from typing import Any

from et_passkit.accuracy.isolation import CAN_FORK, ToolError, Worker
from et_passkit.contracts.errors import describe

_MOST_PROCESSES = 8  # Each holds a whole lowering in memory.


def in_parallel(jobs: Sequence[Callable[[], Any]], forks: bool) -> Iterator[Any]:
    """Each job's result in order, or its error as text. Without ``forks`` they run here."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = min(cores or 1, _MOST_PROCESSES, len(jobs)) if forks and CAN_FORK else 1
    if count < 2:
        yield from map(_result, jobs)
        return
    idle: SimpleQueue[Worker] = SimpleQueue()

    def ask(index: int) -> Any:
        worker = idle.get()
        try:
            return worker(index)
        except ToolError as error:
            return str(error)
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        for _ in range(count):  # Forked from this thread, before the others start.
            idle.put(stack.enter_context(closing(Worker(lambda index: jobs[index]()))))
        yield from threads.map(ask, range(len(jobs)))


def _result(job: Callable[[], Any]) -> Any:
    try:
        return job()
    except Exception as error:
        return describe(error)
