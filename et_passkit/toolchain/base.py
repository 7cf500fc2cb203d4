"""A vendor's way from a float program to a partitioned one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Self

from executorch import exir
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.internal import intercepted
from et_passkit.contracts.spec import Context
from et_passkit.engine.internals import unchecked_manager
from et_passkit.reporting.deployment import BuildNeeds, Firmware
from et_passkit.toolchain.auditing import Auditor
from et_passkit.toolchain.patches import REPORT_REJECT
from et_passkit.toolchain.seams import Seams


class Toolchain:
    """Subclass this and name it in `Target`. As it stands, it lowers to the portable kernels.

    Attributes:
        survives_fork: The compiler works in a forked process, so `tune` may use every core.
        folds_weights: Weights are stored as codes. False leaves each in float, behind a quantize.
        method: The name under which the method that is being lowered will be serialised.
    """

    survives_fork: ClassVar[bool] = False
    folds_weights: ClassVar[bool] = True
    method: str = "forward"

    def __init_subclass__(cls) -> None:
        if unused := sorted({"run", "estimate", "has_own_kernels"} & vars(cls).keys()):
            raise PasskitError(
                f"Nothing would use {cls.__name__}.{unused[0]}: simulators and cost models come "
                "from the hook declare_parts. The CHANGELOG.md of et-passkit shows the step."
            )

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

    def prepare_pt2e(self, module: GraphModule, quantizer: Any) -> GraphModule:
        """Add the observers. ``module`` is private and may change."""
        from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

        return prepare_pt2e(module, quantizer)

    def convert_pt2e(self, observed: GraphModule) -> GraphModule:
        """Turn observers into q/dq. Leave the weights unfolded, for the passes that round them."""
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

        return convert_pt2e(observed, fold_quantize=False)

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
        program = edge.exported_program(self.method)
        return unchecked_manager({"forward": program}, None, edge.compile_config)

    def compile_together(self, toolchains: Sequence[Self]) -> Sequence[bytes] | None:
        """New binaries for the delegates of methods that share weights, or None to keep theirs.

        Each of the ``toolchains`` has lowered one of those methods, and all have as many
        delegates. The result has one binary for each, in order, which serves all the methods.
        It goes into the file. The simulator runs each method's own.
        """
        return None

    def to_executorch(
        self, edge: EdgeProgramManager, config: ExecutorchBackendConfig
    ) -> ExecutorchProgramManager:
        """Serialise as the vendor's devices need it. ``edge`` is private and may change."""
        return edge.to_executorch(config)

    def scratch_bytes(self, delegate: LoweredBackendModule) -> int | None:
        """What a delegate takes from the runtime's temporary allocator while it runs.

        None says that its backend allocates from the heap, so that no ``sram_kib`` can be judged.
        """
        return None

    def build_needs(self, kernels: Sequence[str]) -> BuildNeeds:
        """More for the header of a program that this has lowered, and that has these kernels."""
        return BuildNeeds()

    def firmware_files(self, name: str, firmware: Firmware) -> Mapping[str, str]:
        """More texts for `write_firmware`'s folder, by file name.

        Sources named ``{name}_*.c`` or ``.cpp`` are built with the model, and may include
        ``{name}_sizes.h``. A ``runtime.cmake`` may provide the runtime.
        """
        return {}

    def refusals(self, refused: Callable[[Node, str], None]) -> AbstractContextManager[Any]:
        """In it, ``refused(node, reason)`` is called for what the partitioner leaves to the CPU.

        As it stands, this listens to ExecuTorch's ``WhyNoPartitionReporter``.
        """

        def listen(report: Callable[..., None], reporter: Any, node: Node, reason: str) -> None:
            refused(node, reason)
            report(reporter, node, reason)

        return REPORT_REJECT.wrapped(listen)

    def intercept(
        self, owner: Any, name: str, around: Callable[..., Any]
    ) -> AbstractContextManager[None]:
        """In it, this thread's calls of ``owner.name(*args)`` go to ``around(original, *args)``.

        An `Internal` does the same, and also checks the function and that it is reached.
        """
        return intercepted(owner, name, around)

    def open_seams(self, seams: Seams) -> AbstractContextManager[Any]:
        """In it, the backend calls ``seams.run`` for each delegate at each of `Target.seams`."""
        return nullcontext()

    def audit(self, auditor: Auditor) -> None:
        """Show the backend's own passes to the auditor, for the lowering that is about to begin."""
