"""ExecuTorch's flow for Qualcomm's HTP."""

from __future__ import annotations

import contextvars
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from operator import attrgetter
from typing import Any, Self

import torch
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
from executorch.backends.qualcomm.serialization.qc_schema import (
    QcomChipset,
    QnnExecuTorchHtpPerformanceMode,
)
from executorch.backends.qualcomm.utils import utils
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.pass_manager import PassManager

from et_passkit import Auditor, PasskitError, RuntimeSimulator, Seams, Toolchain
from et_passkit.engine import Program, op_name, operand, value
from et_passkit_qualcomm import dialect, patches
from et_passkit_qualcomm.toolchain import audit, sharing
from et_passkit_qualcomm.toolchain.binding import Rebind, bound_to
from et_passkit_qualcomm.toolchain.compile_specs import with_info_log
from et_passkit_qualcomm.toolchain.integer_edges import IntegerEdges
from et_passkit_qualcomm.toolchain.presets import INT8, MixedQuantizer, is_float_among_quantized
from et_passkit_qualcomm.toolchain.refusals import reason_for
from et_passkit_qualcomm.toolchain.traffic import measuring

_REFUSED = re.compile(r"EdgeOpOverload: ([\w.]+)>.* was not decomposed or delegated")
_manager_for = patches.MANAGER_FOR.load()


class Emulator(RuntimeSimulator):
    description = "the HTP emulator and the ExecuTorch runtime"  # Whose backend loads it.


class Htp(Toolchain):
    _edges: IntegerEdges | None = None  # Those of the latest `lower`.

    def partitioner(self, quantized: bool) -> QnnPartitioner:
        options = self.context.options
        mode = options.get("performance_mode", "burst").title().replace("_", "")
        htp = utils.generate_htp_compiler_spec(
            use_fp16=not quantized,
            use_dlbc=options.get("dlbc", False),
            htp_performance_mode=QnnExecuTorchHtpPerformanceMode[f"kHtp{mode}"],
        )
        named = ("shared_buffer", "online_prepare", "profile_level")
        specs = utils.generate_qnn_executorch_compiler_spec(
            self._soc(), htp, **{key: options[key] for key in named if key in options}
        )
        skipped = set(map(_operator, options.get("skip_operators", ())))
        # A buffer inside the delegate loses its first value, and in float its dtype.
        return QnnPartitioner(specs, skip_node_op_set=skipped, skip_mutable_buffer=True)

    def quantizer(self) -> QnnQuantizer:
        quantizer = QnnQuantizer(soc_model=self._soc())
        quantizer.set_default_quant_config(**INT8)
        return quantizer

    def mixed_quantizer(self, default: str, preset_of: Callable[[Node], str]) -> QnnQuantizer:
        return MixedQuantizer(self._soc(), preset_of)

    def compile_config(self) -> EdgeCompileConfig:
        return utils.qnn_edge_config()

    @contextmanager
    def session(self) -> Iterator[None]:
        """On an AMD host the backend turns mkldnn off, which would slow every later model."""
        enabled = torch.backends.mkldnn.enabled
        try:
            with patches.DROPS_COPY.wrapped(_unless_at_a_port):
                yield
        finally:
            if torch.backends.mkldnn.enabled != enabled:
                torch.backends.mkldnn.enabled = enabled

    def prepare(self, program: ExportedProgram, partitioner: Any) -> ExportedProgram:
        return _manager_for(partitioner.backend)().transform_for_export_pipeline(program)

    def is_backend_pass(self, graph_pass: Any) -> bool:
        if isinstance(graph_pass, PassManager):
            return any(map(self.is_backend_pass, graph_pass.passes))
        return type(inspect.unwrap(graph_pass)).__module__.startswith(
            "executorch.backends.qualcomm."
        )

    def backend_passes(
        self, program: ExportedProgram, partitioner: Any, supplied: Sequence[Any]
    ) -> list[Any]:
        if any(map(self.is_backend_pass, supplied)):
            return [bound_to(program, graph_pass) for graph_pass in supplied]
        own = _manager_for(partitioner.backend)().get_to_edge_transform_passes(
            program,
            compiler_specs=partitioner.compiler_specs_snapshot,
            skip_node_id_set=partitioner.skip_node_id_set,
            skip_node_op_set=partitioner.skip_node_op_set,
        )
        return [*supplied, Rebind(own), *own, *filter(None, [self._edges])]

    def lower(
        self,
        program: ExportedProgram,
        passes: Sequence[Any],
        partitioners: Sequence[Any],
        **options: Any,
    ) -> EdgeProgramManager:
        (partitioner,), self._edges = partitioners, IntegerEdges()
        specs, is_float = partitioner.compiler_specs_snapshot, not Program(program).is_quantized
        # The context's specs set up the compiler; only the partitioner's end up in the program.
        compiler = {self.method: with_info_log(specs) if measuring.get() else specs}

        def stays_whole(keeps: Callable[[Node], bool], node: Node) -> bool:
            is_skipped = str(node.target) in partitioner.skip_node_op_set
            return keeps(node) and not (is_skipped or is_float_among_quantized(node))

        self._specs, self.graphs = specs, list[ExportedProgram]()
        kept = sharing.graphs_kept(self.graphs)
        keeping = patches.KEEPS_WHOLE.wrapped(stays_whole)
        try:
            with _explained(), keeping, kept, QnnManagerContext(compiler):
                edge = super().lower(program, [*passes, self._edges], partitioners, **options)
        except PasskitError as error:
            if _REFUSED.search(str(error.__cause__)) and is_float:
                self._require_half_precision()
            raise
        self._edges.restore(edge.exported_program())
        if is_float and not _is_delegated(edge):
            self._require_half_precision()
        return edge

    def compile_together(self, toolchains: Sequence[Self]) -> Sequence[bytes] | None:
        options = self.context.options
        if options.get("online_prepare") or not options.get("weight_sharing", True):
            return None
        graphs = {own.method: own.graphs for own in toolchains}
        return sharing.compiled_together(graphs, self._specs)

    def refusals(self, refused: Callable[[Node, str], None]) -> AbstractContextManager[Any]:
        def listen(ask: Callable[..., bool], support: Any, modules: Any, node: Node) -> bool:
            if not (is_supported := ask(support, modules, node)):
                refused(node, reason_for(node, support))
            return is_supported

        return patches.IS_SUPPORTED.wrapped(listen)

    def open_seams(self, seams: Seams) -> AbstractContextManager[None]:
        def at_start(run: Callable[..., Any], manager: Any, program: Any, **options: Any) -> Any:
            seams.run("edge", program, kernel=dialect.kernel)
            return run(manager, program, **options)

        return patches.PREPROCESS_PASSES.wrapped(at_start)

    def audit(self, auditor: Auditor) -> None:
        audit.show_passes(auditor)

    def _require_half_precision(self) -> None:
        """ExecuTorch's table of chips does not say, so the compiler is asked."""
        model, inputs = torch.nn.Conv2d(2, 2, 1), (torch.ones(1, 2, 2, 2),)
        half = utils.generate_htp_compiler_spec(use_fp16=True)
        specs = utils.generate_qnn_executorch_compiler_spec(self._soc(), half)
        # In a context of its own, where no seam is open and nobody listens for this lowering.
        lower = utils.to_edge_transform_and_lower_to_qnn
        if not _is_delegated(contextvars.Context().run(lower, model, inputs, specs)):
            raise PasskitError(
                f"The HTP of {self.context.chip} has no half precision, so all of a float model "
                "would stay on the CPU. Quantize it, as with quantizer='int8'."
            )

    def _soc(self) -> QcomChipset:
        if self.context.chip is None:
            raise PasskitError("Lowering for Qualcomm needs a chip, as in 'qualcomm:sm8650'.")
        if self.context.chip.upper() not in QcomChipset.__members__:
            known = sorted(chip.name.lower() for chip in QcomChipset if chip)
            raise PasskitError(
                f"The installed ExecuTorch does not know the chip {self.context.chip}. Upgrade it, "
                f"or choose one of {', '.join(known)}."
            )
        return QcomChipset[self.context.chip.upper()]


def _unless_at_a_port(drops: Callable[..., bool], graph_pass: Any, node: Node) -> bool:
    """HTP reads and writes rows, so the CPU must turn a channels-last input or output around."""
    if op_name(node) == "clone" and value(node).stride() != value(operand(node)).stride():
        is_input = operand(node).op == "placeholder" and not value(operand(node)).is_contiguous()
        if is_input or not value(node).is_contiguous():
            return False
    return drops(graph_pass, node)


def _is_delegated(edge: EdgeProgramManager) -> bool:
    return bool(Program(edge.exported_program()).find({"executorch_call_delegate"}))


def _operator(name: str) -> str:
    """The backend would pass over a name that it does not know."""
    with suppress(AttributeError):
        if name.count(".") == 2:
            return str(attrgetter(name)(torch.ops))
    raise PasskitError(
        f"skip_operators has {name!r}, which is no operator. Give its overload too, as in "
        "aten.add.Tensor or aten.linear.default."
    )


@contextmanager
def _explained() -> Iterator[None]:
    """Give the way out of the two failures that a user can mend."""
    try:
        yield
    except RuntimeError as error:
        if "Failed to initialize QNN backend" in str(error):
            raise PasskitError(
                "The QNN libraries did not load. Add $QNN_SDK_ROOT/lib/x86_64-linux-clang to "
                "LD_LIBRARY_PATH before Python starts."
            ) from error
        if refused := _REFUSED.search(str(error)):
            raise PasskitError(
                f"The backend keeps {refused[1]} whole, but HTP refused it; the compiler's log "
                "above says why. Export with static shapes, or write that operator in parts."
            ) from error
        raise
