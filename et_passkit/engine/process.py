"""Keep a lowering from disturbing the rest of its process."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch

from et_passkit.engine import internals

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_turn = threading.RLock()


def contained(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Threads take turns, since torch traces with global state. No draw or weight outlasts it."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _turn, torch.random.fork_rng(devices=[]):
            try:
                return function(*args, **kwargs)
            finally:
                internals.forget_programs()

    return call


@contextmanager
def writing_in_order() -> Iterator[None]:
    """In it, the last write to a repeated index wins, as on the runtime. Threads would race."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _start_afresh() -> None:
    """In a fork, the thread whose turn it was may be gone."""
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
