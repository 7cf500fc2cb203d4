"""Vendor graph passes for ExecuTorch: found through entry points, verified by running them.

Importing this package does not import torch; the names that need it load on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from et_passkit.errors import PassError, PasskitError, PasskitWarning, VerificationError
from et_passkit.hookspecs import hookimpl
from et_passkit.observer import Observer
from et_passkit.planning import Plan, plan
from et_passkit.report import Report
from et_passkit.spec import Context, PassSpec, Target

if TYPE_CHECKING:
    from et_passkit.lowering import lower, measure
    from et_passkit.partitioners import PassesMixin, WithPasses, to_edge_transform_and_lower
    from et_passkit.recipes import add_to_recipe
    from et_passkit.replaying import replay, shrink
    from et_passkit.toolchain import Estimate, Toolchain
    from et_passkit.tuning import tune

__version__ = "0.1.0"
__all__ = [
    "Context",
    "Estimate",
    "Observer",
    "PassError",
    "PassSpec",
    "PassesMixin",
    "PasskitError",
    "PasskitWarning",
    "Plan",
    "Report",
    "Target",
    "Toolchain",
    "VerificationError",
    "WithPasses",
    "add_to_recipe",
    "hookimpl",
    "lower",
    "measure",
    "plan",
    "replay",
    "shrink",
    "to_edge_transform_and_lower",
    "tune",
]

_LAZY = {
    "Estimate": "toolchain",
    "PassesMixin": "partitioners",
    "Toolchain": "toolchain",
    "WithPasses": "partitioners",
    "add_to_recipe": "recipes",
    "lower": "lowering",
    "measure": "lowering",
    "replay": "replaying",
    "shrink": "replaying",
    "to_edge_transform_and_lower": "partitioners",
    "tune": "tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
