"""Vela's summaries of the delegates as one estimate."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence

import torch
from executorch.exir import EdgeProgramManager

from et_passkit import Estimate, PasskitWarning

Summary = Mapping[str, str]
"""The row of Vela's summary file for one delegate. Memory is in KiB."""


def estimate_of(edge: EdgeProgramManager, summaries: Sequence[Summary]) -> Estimate:
    """Delegates take turns with one scratch buffer. Weights and the CPU's arena stay throughout."""
    cycles = sum(float(summary["cycles_total"]) for summary in summaries)
    sram = max(float(summary["sram_memory_used"]) for summary in summaries)
    sram += sum(map(_weights_in_sram, summaries))
    if summaries[0]["feature_map_storage_area"] == "SRAM":  # Else the NPU has the SRAM to itself.
        sram += _arena_kib(edge)
    return Estimate(int(cycles), "cycles", round(sram, 1))


def _weights_in_sram(summary: Summary) -> float:
    """In Sram_Only, Vela books constants to an on-chip flash that it gives the SRAM's speed."""
    is_sram = summary["on_chip_flash_bandwidth"] == summary["sram_bandwidth"]
    return float(summary["on_chip_flash_memory_used"]) if is_sram else 0.0


def _arena_kib(edge: EdgeProgramManager) -> float:
    """What ExecuTorch plans for inputs, outputs and the tensors between delegates."""
    try:
        with torch.no_grad():  # to_executorch edits its program, and may write to its state.
            plans = copy.deepcopy(edge).to_executorch().executorch_program.execution_plan
    except Exception as error:
        warnings.warn(
            f"The SRAM figure leaves out the CPU's arena, because to_executorch fails: {error}",
            PasskitWarning,
            stacklevel=2,
        )
        return 0.0
    return max(sum(plan.non_const_buffer_sizes) for plan in plans) / 1024
