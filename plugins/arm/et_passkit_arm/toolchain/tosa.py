"""What the flows of ExecuTorch's TOSA backends have in common."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from executorch.exir import EdgeCompileConfig
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit import Auditor, Seams, Toolchain
from et_passkit_arm.toolchain import audit, presets
from et_passkit_arm.toolchain.seams import opened


class Tosa(Toolchain):
    """As it stands, for a partitioner that the user gave."""

    survives_fork = True

    def compile_spec(self) -> Any:
        return self.context.partitioner.compile_spec

    def new_cost(self) -> Callable[[ExportedProgram], float] | None:
        """The compiler's estimate for one delegate, if it gives one."""
        return None

    def quantizer(self) -> Any:
        return presets.vendors_own(self.compile_spec())

    def mixed_quantizer(self, default: str, preset_of: Callable[[Node], str]) -> Any:
        return presets.MixedQuantizer(self.compile_spec(), default, preset_of)

    def compile_config(self) -> EdgeCompileConfig:
        return EdgeCompileConfig(_check_ir_validity=False)

    def open_seams(self, seams: Seams) -> AbstractContextManager[None]:
        return opened(seams, self.compile_spec(), self.new_cost)

    def audit(self, auditor: Auditor) -> None:
        audit.show_passes(auditor)
