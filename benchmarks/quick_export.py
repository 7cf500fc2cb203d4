"""Make many small lowerings in one process about a third quicker."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch._export import utils

_LISTER = "_materialize_cpp_cia_ops"


def operators_listed_once() -> AbstractContextManager[Any]:
    """torch looks up every composite operator some 200 times a lowering. Once gives the same."""
    return mock.patch.object(utils, _LISTER, functools.cache(getattr(utils, _LISTER)))
