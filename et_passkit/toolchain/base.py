"""What `lower` needs from a vendor: a partitioner, a quantizer, and any steps of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from executorch import exir
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from executorch.exir.backend.utils import WhyNoPartitionReporter
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import Context
from et_passkit.toolchain.auditing import Auditor
from et_passkit.toolchain.interception import intercepted
from et_passkit.toolchain.seams import Seams


@dataclass(frozen=True)
class OperatorCost:
    """A part of an `Estimate`, in its unit.

    Attributes:
        node: The node that causes it, in any graph that has kept the model's source lines.
        floor: What would be left if its weights took no time to read. Give it only if the compiler
            compresses weights, so that fewer levels are read faster.
        bound: ``"compute"`` or ``"memory"``, if the compiler says which it waits for.
        is_guessed: The compiler did not name the node, which is that of a neighbour.
    """

    node: Node
    value: float
    floor: float | None = None
    bound: str = ""
    is_guessed: bool = False


@dataclass(frozen=True)
class Estimate:
    """A vendor's cost for all delegates of a model. Lower is better."""

    value: float
    unit: str
    sram_kib: float | None = None
    operators: Sequence[OperatorCost] = field(default=(), repr=False, compare=False)


class Toolchain:
    """Subclass this and name it in `Target`. As it stands, it lowers to the portable kernels.

    Attributes:
        simulator: What runs the vendor's delegates on this machine, as reports are to name it.
        has_own_kernels: The result calls kernels that only the device has, and no delegate. It is
            simulated on their definitions in PyTorch.
        always_estimates: `estimate` costs little and disturbs nothing, so `lower` uses it too.
        survives_fork: The compiler works in a forked process, so `tune` may use every core.
        method: The name under which the method that is being lowered will be serialised.
    """

    simulator: ClassVar[str] = ""
    has_own_kernels: ClassVar[bool] = False
    always_estimates: ClassVar[bool] = False
    survives_fork: ClassVar[bool] = False
    method: str = "forward"

    def __init__(self, context: Context) -> None:
        self.context = context

    def partitioner(self, quantized: bool) -> Any | None:
        """The partitioner to use when the user named the target instead of giving one."""
        return None

    def quantizer(self) -> Any:
        """The PT2E quantizer that ``quantizer="int8"`` stands for."""
        raise PasskitError(
            f"The target {self.context.target} has no default quantizer. Pass a Quantizer."
        )

    def mixed_quantizer(self, default: str, preset_of: Callable[[Node], str]) -> Any:
        """A PT2E quantizer that gives each node the preset which ``preset_of`` names.

        The names are ``int8``, ``float`` and those of the target's presets that quantize.
        ``preset_of`` also knows the nodes that the quantizer makes. Most nodes have ``default``.
        """
        raise PasskitError(
            f"The plugin for {self.context.target} cannot choose a preset for each layer. Use "
            "quantizer='int8' without overrides, or pass a Quantizer."
        )

    def compile_config(self) -> EdgeCompileConfig:
        """The config to use when the user gives none."""
        return EdgeCompileConfig()

    def session(self) -> AbstractContextManager[Any]:
        """Surrounds each use of the vendor's stack, to undo what that changes in the process."""
        return nullcontext()

    def prepare(self, program: ExportedProgram, partitioner: Any) -> ExportedProgram:
        """The vendor's own steps before ``to_edge``. ``program`` is private and may change."""
        return program

    def is_backend_pass(self, graph_pass: Any) -> bool:
        """Whether an edge pass that a user supplies is the vendor's own, which follows ours."""
        return False

    def backend_passes(
        self, program: ExportedProgram, partitioner: Any, supplied: Sequence[Any]
    ) -> list[Any]:
        """The vendor's own edge passes, which run after ours. A user may have ``supplied`` them."""
        return list(supplied)

    def lower(
        self,
        program: ExportedProgram,
        passes: Sequence[Any],
        partitioners: Sequence[Any],
        **options: Any,
    ) -> EdgeProgramManager:
        """Convert to edge, run ``passes`` and partition. ``program`` is private and may change.

        ``options`` are those of ExecuTorch's ``to_edge_transform_and_lower``. The result's method
        is ``forward``.
        """
        passes = list(passes)
        for partitioner in partitioners:
            program = self.prepare(program, partitioner)
            passes += self.backend_passes(program, partitioner, ())
        named = {self.method: program}  # A backend may compile the name in.
        edge = exir.to_edge_transform_and_lower(named, passes, list(partitioners), **options)
        if self.method == "forward":
            return edge
        unchecked = replace(edge.compile_config, _check_ir_validity=False)
        return EdgeProgramManager(edge.exported_program(self.method), None, unchecked)

    def estimate(
        self, lower: Callable[[], EdgeProgramManager]
    ) -> tuple[EdgeProgramManager, Estimate | None]:
        """Call ``lower`` once, and collect what the vendor's compiler says meanwhile."""
        return lower(), None

    def prefers_less_memory(self) -> bool:
        """Whether the user has told the compiler that SRAM counts for more than time."""
        return False

    def to_executorch(
        self, edge: EdgeProgramManager, config: ExecutorchBackendConfig
    ) -> ExecutorchProgramManager:
        """Serialise as the vendor's devices need it. ``edge`` is private and may change."""
        return edge.to_executorch(config)

    def scratch_bytes(self, delegate: LoweredBackendModule) -> int:
        """What a delegate takes from the runtime's temporary allocator while it runs."""
        return 0

    def refusals(self, refused: Callable[[Node, str], None]) -> AbstractContextManager[Any]:
        """In it, ``refused(node, reason)`` is called for what the partitioner leaves to the CPU.

        As it stands, this listens to ExecuTorch's ``WhyNoPartitionReporter``.
        """

        def listen(report: Callable[..., None], reporter: Any, node: Node, reason: str) -> None:
            refused(node, reason)
            report(reporter, node, reason)

        return self.intercept(WhyNoPartitionReporter, "report_reject", listen)

    def run(
        self, delegate: LoweredBackendModule, inputs: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        """Compute one call of a delegate, in a process of its own that is free to abort.

        Without this method, delegates run on the ExecuTorch runtime if that has their backend.
        """
        raise NotImplementedError

    def cannot_run(self, delegate: LoweredBackendModule) -> str | None:
        """Why `run` cannot take a delegate here, if there is a reason."""
        return None

    def intercept(
        self, owner: Any, name: str, around: Callable[..., Any]
    ) -> AbstractContextManager[None]:
        """In it, this thread's calls of ``owner.name(*args)`` go to ``around(original, *args)``.

        This is for you to call, where your backend has no other way to hand something out.
        """
        return intercepted(owner, name, around)

    def open_seams(self, seams: Seams) -> AbstractContextManager[Any]:
        """In it, the backend calls ``seams.run`` for each delegate at each of `Target.seams`."""
        return nullcontext()

    def audit(self, auditor: Auditor) -> None:
        """Show the backend's own passes to the auditor, for the lowering that is about to begin."""
