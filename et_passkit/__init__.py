"""Vendor graph passes for ExecuTorch: found through entry points, verified by running them.

Importing this package does not import torch; the names that need it load on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from et_passkit.api.plan import Plan, plan
from et_passkit.api.saving import load_plan, save_plan
from et_passkit.contracts.errors import (
    AccuracyError,
    PassError,
    PasskitError,
    PasskitWarning,
    VerificationError,
)
from et_passkit.contracts.hookspecs import hookimpl
from et_passkit.contracts.internal import Internal
from et_passkit.contracts.parts import Part, Preset
from et_passkit.contracts.spec import Context, PassSpec
from et_passkit.contracts.step import Step
from et_passkit.contracts.target import Option, Target
from et_passkit.contracts.version import VERSION
from et_passkit.lowering.report import Report
from et_passkit.reporting.accuracy import (
    Accuracy,
    BackendFault,
    LayerError,
    OutputAccuracy,
    PartAccuracy,
)
from et_passkit.reporting.deployment import (
    IO,
    BuildNeeds,
    Firmware,
    PlannedBuffer,
    Port,
    ProfileRow,
)
from et_passkit.reporting.observer import Observer
from et_passkit.reporting.quantization import Candidate, Choice, Quantization
from et_passkit.reporting.records import Cost, Hunk, Location, NodeView, PassRecord, Remark, Verdict
from et_passkit.reporting.scores import ChangedInput, Score

if TYPE_CHECKING:
    from et_passkit.accuracy.simulation import PyTorchSimulator, RuntimeSimulator, Simulator
    from et_passkit.accuracy.timing import RuntimeTimer
    from et_passkit.api.lowering import lower, measure, simulator, to_executorch, write_firmware
    from et_passkit.api.partitioners import (
        PassesMixin,
        WithPasses,
        open_seams,
        to_edge_transform_and_lower,
    )
    from et_passkit.api.recipes import add_to_recipe
    from et_passkit.api.replaying import replay, shrink
    from et_passkit.api.training import prepare_qat
    from et_passkit.api.tuning import Trial, Tuning, tune
    from et_passkit.data.labels import Labels
    from et_passkit.data.photographs import Photographs, load_photographs
    from et_passkit.lowering.lowered import Lowered
    from et_passkit.toolchain.auditing import Auditor
    from et_passkit.toolchain.base import Toolchain
    from et_passkit.toolchain.parts import (
        CostModel,
        DelegateSimulator,
        Estimate,
        Loaded,
        Loader,
        LoweredMethod,
        Metric,
        OperatorCost,
        ProgramSimulator,
        Reader,
    )
    from et_passkit.toolchain.seams import Seams

__version__ = VERSION
__all__ = [
    "IO",
    "Accuracy",
    "AccuracyError",
    "Auditor",
    "BackendFault",
    "BuildNeeds",
    "Candidate",
    "ChangedInput",
    "Choice",
    "Context",
    "Cost",
    "CostModel",
    "DelegateSimulator",
    "Estimate",
    "Firmware",
    "Hunk",
    "Internal",
    "Labels",
    "LayerError",
    "Loaded",
    "Loader",
    "Location",
    "Lowered",
    "LoweredMethod",
    "Metric",
    "NodeView",
    "Observer",
    "OperatorCost",
    "Option",
    "OutputAccuracy",
    "Part",
    "PartAccuracy",
    "PassError",
    "PassRecord",
    "PassSpec",
    "PassesMixin",
    "PasskitError",
    "PasskitWarning",
    "Photographs",
    "Plan",
    "PlannedBuffer",
    "Port",
    "Preset",
    "ProfileRow",
    "ProgramSimulator",
    "PyTorchSimulator",
    "Quantization",
    "Reader",
    "Remark",
    "Report",
    "RuntimeSimulator",
    "RuntimeTimer",
    "Score",
    "Seams",
    "Simulator",
    "Step",
    "Target",
    "Toolchain",
    "Trial",
    "Tuning",
    "Verdict",
    "VerificationError",
    "WithPasses",
    "add_to_recipe",
    "hookimpl",
    "load_photographs",
    "load_plan",
    "lower",
    "measure",
    "open_seams",
    "plan",
    "prepare_qat",
    "replay",
    "save_plan",
    "shrink",
    "simulator",
    "to_edge_transform_and_lower",
    "to_executorch",
    "tune",
    "write_firmware",
]

_LAZY = {
    "accuracy.simulation": "PyTorchSimulator RuntimeSimulator Simulator",
    "accuracy.timing": "RuntimeTimer",
    "api.lowering": "lower measure simulator to_executorch write_firmware",
    "api.partitioners": "PassesMixin WithPasses open_seams to_edge_transform_and_lower",
    "api.recipes": "add_to_recipe",
    "api.replaying": "replay shrink",
    "api.training": "prepare_qat",
    "api.tuning": "Trial Tuning tune",
    "data.labels": "Labels",
    "data.photographs": "Photographs load_photographs",
    "lowering.lowered": "Lowered",
    "toolchain.auditing": "Auditor",
    "toolchain.base": "Toolchain",
    "toolchain.parts": "CostModel DelegateSimulator Estimate LoweredMethod Metric OperatorCost "
    "ProgramSimulator Reader Loaded Loader",
    "toolchain.seams": "Seams",
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
