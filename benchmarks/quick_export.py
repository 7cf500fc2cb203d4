"""Make many small lowerings in one process about a third quicker."""

from __future__ import annotations

import functools

from torch._export import utils


def list_operators_once() -> None:
    """torch looks up every composite operator some 200 times a lowering. Once gives the same."""
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)  # noqa: SLF001
