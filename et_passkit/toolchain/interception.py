"""Wrap a function of another library for a while, in this thread alone."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from et_passkit.contracts.errors import PasskitError

Key = tuple[Any, str]
Arounds = Mapping[Key, tuple[Callable[..., Any], ...]]

_active: ContextVar[Arounds | None] = ContextVar("active", default=None)
_installed: dict[Key, tuple[Any, int]] = {}  # The original, and how many threads need the wrapper.
_lock = threading.Lock()


@contextmanager
def intercepted(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """``owner.name(*args)`` calls ``around(original, *args)``, inside any earlier interception."""
    if name not in vars(owner):
        raise PasskitError(
            f"{owner.__name__} has no {name} in the installed version. Install the version that "
            "the plugin asks for."
        )
    key, active = (owner, name), _active.get() or {}
    with _lock:
        original, users = _installed.get(key) or (vars(owner)[name], 0)
        if not users:
            setattr(owner, name, _wrapper(key, original))
        _installed[key] = original, users + 1
    token = _active.set({**active, key: (*active.get(key, ()), around)})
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
        call = original
        for around in reversed((_active.get() or {}).get(key, ())):
            call = functools.partial(around, call)
        return call(*args, **kwargs)

    return wrapper
