"""Keep a lowering from disturbing the rest of its process."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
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


def _start_afresh() -> None:
    """In a fork, the thread whose turn it was may be gone."""
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
