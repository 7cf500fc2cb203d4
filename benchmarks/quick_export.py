"""Make many small lowerings in one process quicker. The results are the same."""

from __future__ import annotations

import functools
import gc
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from unittest import mock

from torch import _ops
from torch._export import utils
from torch.fx import graph_module

_LISTER = "_materialize_cpp_cia_ops"


@functools.lru_cache(maxsize=64)
def _code_of(source: str) -> CodeType:
    return compile(source, "<graph>", "exec", dont_inherit=True)


def _compiled(source: str, file: str, *_: object, **__: object) -> CodeType:
    module = _code_of(source)
    inner = (c.replace(co_filename=file) if type(c) is CodeType else c for c in module.co_consts)
    return module.replace(co_filename=file, co_consts=tuple(inner))


@contextmanager
def quick_export() -> Iterator[None]:
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)  # Tracing makes millions of small objects.
    try:
        with (
            # torch looks up every composite operator some 200 times a lowering.
            mock.patch.object(utils, _LISTER, functools.cache(getattr(utils, _LISTER))),
            # It builds two annotations for each kernel that it registers. typing caches its own.
            mock.patch.object(_ops, "Callable", typing.Callable),
            # Most of a backend's passes leave a graph as it was, and compile its code again.
            mock.patch.object(graph_module, "compile", _compiled, create=True),
        ):
            yield
    finally:
        gc.set_threshold(*thresholds)
