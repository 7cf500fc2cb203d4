"""Make many small lowerings in one process quicker. The results are the same."""

from __future__ import annotations

import copy
import functools
import gc
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any
from unittest import mock

from executorch.backends.xnnpack.quantizer import xnnpack_quantizer_utils
from torch import _ops
from torch._export import utils
from torch.fx import GraphModule, graph_module
from torchao.quantization.pt2e.utils import _get_aten_graph_module_for_pattern as _trace

_LISTER = "_materialize_cpp_cia_ops"
_PATTERNS: dict[tuple[Any, ...], GraphModule] = {}


@functools.lru_cache(maxsize=64)
def _code_of(source: str) -> CodeType:
    return compile(source, "<graph>", "exec", dont_inherit=True)


def _compiled(source: str, file: str, *_: object, **__: object) -> CodeType:
    module = _code_of(source)
    inner = (c.replace(co_filename=file) if type(c) is CodeType else c for c in module.co_consts)
    return module.replace(co_filename=file, co_consts=tuple(inner))


def _traced_once(pattern: Any, *args: Any) -> GraphModule:
    inputs, *flags = args
    settings = (cell.cell_contents for cell in pattern.fn.__closure__)
    key = pattern.fn.__code__, *settings, *(x.shape for x in inputs), *flags
    if key not in _PATTERNS:
        _PATTERNS[key] = _trace(pattern, *args)
    return copy.deepcopy(_PATTERNS[key])  # The matcher edits it.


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
            # XNNPACK's quantizer traces the same twelve patterns of a batch norm for each model.
            mock.patch.object(xnnpack_quantizer_utils, _trace.__name__, _traced_once),
        ):
            yield
    finally:
        gc.set_threshold(*thresholds)
