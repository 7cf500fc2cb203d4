"""Wrap a function of another library for a while, in this thread alone."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Key = tuple[Any, str]

_active: ContextVar[Mapping[Key, Callable[..., Any]] | None] = ContextVar("active", default=None)
_installed: dict[Key, tuple[Any, int]] = {}  # The original, and how many threads need the wrapper.
_lock = threading.Lock()


@contextmanager
def intercepted(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """``owner.name(*args)`` calls ``around(original, *args)``. ``owner`` must define the name."""
    key = owner, name
    with _lock:
        original, users = _installed.get(key) or (vars(owner)[name], 0)
        if not users:
            setattr(owner, name, _wrapper(key, original))
        _installed[key] = original, users + 1
    token = _active.set({**(_active.get() or {}), key: around})
    try:
        yield
    finally:
        _active.reset(token)
        with _lock:
            _, users = _installed.pop(key)
            if users > 1:
                _installed[key] = original, users - 1
            else:
                setattr(owner, name, original)


def _wrapper(key: Key, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        around = (_active.get() or {}).get(key)
        return around(original, *args, **kwargs) if around else original(*args, **kwargs)

    return wrapper
