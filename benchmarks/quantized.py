"""A stretch of the pipeline, for benchmarks and tests that stop before the backend."""

from __future__ import annotations

from typing import Any

import et_passkit
from et_passkit.api.lowering import read_trial
from et_passkit.api.plan import schedule_of
from et_passkit.lowering import pipeline, toolchains
from et_passkit.lowering.unit import Method


def quantized(model: Any, inputs: Any, target: Any, **options: Any) -> Method:
    """Its ``program`` is what `lower` would give the backend. By default in int8."""
    task = read_trial(model, inputs, target, {"quantizer": "int8"} | options)
    stages = pipeline.pre_quant, pipeline.calibrate, pipeline.quantize
    return pipeline.run_stretch(task.unit.methods["forward"], task.request, *stages)


def toolchain_of(target: str) -> et_passkit.Toolchain:
    return toolchains.toolchain_of(schedule_of(et_passkit.plan(target)))
