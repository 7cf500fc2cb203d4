"""Collect what Vela says about each delegate, through the backend's own dump folder."""

from __future__ import annotations

import copy
import csv
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from executorch.exir import EdgeProgramManager
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, PartitionResult
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from et_passkit import Estimate, PasskitWarning

Summary = Mapping[str, str]
"""The row of Vela's summary file for one delegate. Memory is in KiB."""

_DUMP_FOLDER = "debug_artifact_path"  # The compile spec's key.


class Recording:
    """Gives each delegate a folder of its own, because Vela uses the same file names for all.

    Nothing is patched, so other threads see no difference. On exit, the files also go to the folder
    that the user's compile spec names, as they would have without us.
    """

    def __init__(self) -> None:
        self.summaries: list[Summary] = []
        self._root = tempfile.TemporaryDirectory()
        self._users_specs: dict[str, list[CompileSpec]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._root:
            for folder, specs in self._users_specs.items():
                if wanted := _dump_folder(specs):
                    shutil.copytree(folder, wanted, dirs_exist_ok=True)

    def watch(self, partitioner: Any) -> Any:
        """A copy of a partitioner whose delegates dump into our folders."""

        def partition(program: ExportedProgram) -> PartitionResult:
            result = partitioner.partition(program)
            tags = result.partition_tags.items()
            result.partition_tags = {tag: self._redirected(spec) for tag, spec in tags}
            return result

        twin = copy.copy(partitioner)
        twin.partition = partition
        return twin

    def finish(self, edge: EdgeProgramManager) -> None:
        """Read the summaries, and give each delegate the user's specs back: they are serialised."""
        for module in edge.exported_program().graph_module.modules():
            if not isinstance(module, LoweredBackendModule):
                continue
            if (folder := _dump_folder(module.compile_specs)) in self._users_specs:
                module.compile_specs[:] = self._users_specs[folder]
                for file in Path(folder).rglob("*summary*.csv"):
                    self.summaries.append(next(csv.DictReader(file.read_text().splitlines())))

    def _redirected(self, spec: DelegationSpec) -> DelegationSpec:
        folder = tempfile.mkdtemp(dir=self._root.name)
        self._users_specs[folder] = spec.compile_specs
        others = (entry for entry in spec.compile_specs if entry.key != _DUMP_FOLDER)
        return DelegationSpec(
            spec.backend_id, [*others, CompileSpec(_DUMP_FOLDER, folder.encode())]
        )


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
        # to_executorch edits the program that it is called on.
        plans = copy.deepcopy(edge).to_executorch().executorch_program.execution_plan
    except Exception as error:
        warnings.warn(
            f"The SRAM figure leaves out the CPU's arena, because to_executorch fails: {error}",
            PasskitWarning,
            stacklevel=2,
        )
        return 0.0
    return max(sum(plan.non_const_buffer_sizes) for plan in plans) / 1024


def _dump_folder(specs: Sequence[CompileSpec]) -> str:
    return next((entry.value.decode() for entry in specs if entry.key == _DUMP_FOLDER), "")
