"""Use the insides of another library, so that a change there is an error and never silent."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from typing import Any

from et_passkit.contracts.errors import PasskitError

Key = tuple[Any, str]
Arounds = Mapping[Key, tuple[Callable[..., Any], ...]]

_active: ContextVar[Arounds | None] = ContextVar("active", default=None)
_installed: dict[Key, tuple[Any, int]] = {}  # The original, and how many threads need the wrapper.
_lock = threading.Lock()


@dataclass(frozen=True)
class Internal:
    """A function that a plugin wraps, or a private name that it imports. See ``patches.py``.

    Attributes:
        address: ``"module:name"`` or ``"module:Class.name"``.
        why: What it is needed for, and what its owner lacks that would do instead.
        parameters: The names with which the function's parameters must begin.
        within: The address of a function, no call of which may end before the wrap was reached.
            Without one, it must be reached while it is in place.
        may_be_idle: Nothing comes out wrong if the wrap is never reached.
    """

    address: str
    why: str
    _: KW_ONLY
    parameters: str = ""
    within: str = ""
    may_be_idle: bool = False

    def load(self) -> Any:
        try:
            found = pkgutil.resolve_name(self.address)
        except (ImportError, AttributeError) as error:
            raise self._moved("is gone") from error
        if expected := self.parameters.split():
            signature = inspect.signature(found)
            takes_any = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
            if list(signature.parameters)[: len(expected)] != expected and not takes_any:
                raise self._moved(f"no longer takes ({', '.join(expected)})")
        return found

    @contextmanager
    def wrapped(self, around: Callable[..., Any]) -> Iterator[None]:
        """In it, this thread's calls go to ``around(original, *args)``."""
        self.load()
        is_missed = not self.may_be_idle

        def reach(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_missed
            is_missed = False
            return around(*args, **kwargs)

        def then_check(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            if is_missed:
                raise self._moved("was never called")
            return result

        checking = _at(self.within, then_check) if self.within else nullcontext()
        with _at(self.address, reach), checking:
            yield
        if is_missed and not self.within:
            raise self._moved("was never called")

    def _moved(self, how: str) -> PasskitError:
        owner = self.address.partition(".")[0]
        return PasskitError(
            f"{self.address} {how} in the installed {owner}. {self.why}. Install the version of "
            f"{owner} that the plugin asks for, or upgrade the plugin."
        )


def _at(address: str, around: Callable[..., Any]) -> Any:
    module, _, path = address.partition(":")
    owner, _, name = path.rpartition(".")
    return intercepted(pkgutil.resolve_name(f"{module}:{owner}"), name, around)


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
