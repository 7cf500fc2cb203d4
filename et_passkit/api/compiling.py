"""The stages of a lowering, in order. Each takes a program, and leaves it as it was."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import executorch.kernels.quantized  # noqa: F401  to_executorch needs these for q/dq on the CPU.
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from torch.export import ExportedProgram

from et_passkit.accuracy.analysis import Snapshots
from et_passkit.accuracy.execution import Function
from et_passkit.accuracy.simulation import Simulator, remember_toolchains
from et_passkit.api.leftovers import Refusals
from et_passkit.api.partitioners import hooks_paused
from et_passkit.api.plan import Plan, extras_of, for_presets, pipeline_of
from et_passkit.api.toolchains import toolchain_of
from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import EDGE_STAGES
from et_passkit.contracts.step import Step
from et_passkit.engine import forks
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.planning.pipeline import Pipeline, Settings
from et_passkit.quantization.calibration import Call
from et_passkit.quantization.integer_io import IntegerEdges, io_of
from et_passkit.quantization.pt2e import Quantized, quantize
from et_passkit.quantization.scheme import Scheme
from et_passkit.quantization.sharing import SHARE_SCALES, Shared
from et_passkit.quantization.unrounded import rounding_only_at
from et_passkit.reporting.records import PassRecord, Remark, Verdict
from et_passkit.running import stages
from et_passkit.running.audit import auditing
from et_passkit.running.seams import seams_open
from et_passkit.verification.interpreter import Eager


@dataclass(frozen=True)
class Lowering:
    """``typical`` is a call of the kind that the program was made for."""

    edge: EdgeProgramManager
    snapshots: Snapshots
    typical: Call
    on_cpu: list[Remark]


@dataclass(frozen=True)
class Output:
    """The arguments of `lower` that shape its result, and the method's name in it."""

    compile_config: EdgeCompileConfig | None = None
    generate_etrecord: bool = False
    quantized_io: bool = False
    constant_methods: Mapping[str, Any] | None = None
    method: str = "forward"


class Compiler:
    """A plan, a vendor's toolchain, and the user's choices for one lowering.

    ``quantizer`` is a `Scheme`, a PT2E quantizer or None.
    """

    def __init__(self, plan: Plan, quantizer: Any = None, output: Output | None = None) -> None:
        self._scheme = scheme = quantizer if isinstance(quantizer, Scheme) else None
        self.plan = for_presets(plan, scheme.in_use) if scheme else plan
        self.toolchain, self._output = toolchain_of(plan), output or Output()
        self.toolchain.method = self._output.method
        self._quantizer = None if scheme and not scheme.quantizes else quantizer

    def lower(
        self,
        model: ExportedProgram,
        example: Call,
        calibration: Iterable[Any] | None,
        dynamic_shapes: Any,
    ) -> Lowering:
        self._require_float(model)
        pipeline, flat = pipeline_of(self.plan), pytree.tree_leaves(example)
        with self.toolchain.session(), auditing(pipeline, self.toolchain, flat):
            quantizer = self.new_quantizer()
            is_quantized = Program(model).is_quantized or quantizer is not None
            if self._output.quantized_io and not is_quantized:
                raise PasskitError("quantized_io needs a quantized model. Add quantizer='int8'.")
            partitioners = self._partitioners(is_quantized)
            compiled = rewritten = self.plan.pre_quant(model, flat)
            unfolded, batches = None, [example]
            if quantizer is not None:
                found = quantize(
                    *(rewritten, example, quantizer, calibration, dynamic_shapes, self._scheme),
                    sharing=self._sharing.build(None) if self._sharing else None,
                    keeps_batches=self._output.quantized_io,
                )
                if self._sharing:
                    _report(self._sharing, found.shared, pipeline)
                compiled, unfolded, batches = found.program, found.unfolded, found.batches
            edges = IntegerEdges(compiled, batches) if self._output.quantized_io else None
            with self.toolchain.refusals(refusals := Refusals()):
                edge, around = self._to_backend(pipeline, compiled, flat, partitioners, edges)
        lowered = _copy(edge.exported_program())  # to_executorch will edit the user's.
        io = io_of(lowered, edges)
        snapshots = Snapshots(model, rewritten, unfolded, compiled, around, lowered, io)
        return Lowering(
            edge, snapshots, batches[0], refusals.explain(lowered) if partitioners else []
        )

    def quantized(
        self,
        rewritten: ExportedProgram,
        example: Call,
        calibration: Iterable[Any] | None,
        dynamic_shapes: Any,
        shares_scales: bool = False,
    ) -> Quantized:
        """Only the quantizer's stage."""
        self._require_float(rewritten)
        with self.toolchain.session():
            quantizer = self.new_quantizer()
            sharing = self._sharing.build(None) if self._sharing and shares_scales else None
            return quantize(
                rewritten, example, quantizer, calibration, dynamic_shapes, self._scheme, sharing
            )

    def through_backend(self, program: ExportedProgram) -> Function:
        """What the edge passes and the backend make of a part of a model, unreported."""
        quiet = replace(pipeline_of(self.plan), settings=Settings(verify=False))
        with self.toolchain.session():
            partitioners = self._partitioners(Program(program).is_quantized)
            edge, _ = self._to_backend(quiet, program, None, partitioners)
        simulator = Simulator(edge.exported_program(), None)
        return lambda inputs: simulator.run(inputs)[1]

    def through_quantizer(self, program: ExportedProgram) -> Function:
        """What the quantizer's own passes make of a part of a model, with nothing rounded."""
        unfolded = self.quantized(program, Call(*program.example_inputs), None, None).unfolded
        return Eager(unfolded, rounding_only_at(unfolded, ()))

    def _require_float(self, model: ExportedProgram) -> None:
        if self._quantizer is not None and Program(model).is_quantized:
            raise PasskitError(
                "The model is already quantized. Give its float form, or no quantizer."
            )

    def new_quantizer(self) -> Any:
        if not isinstance(scheme := self._quantizer, Scheme):
            return self._quantizer
        if scheme.is_vendors_own:
            return self.toolchain.quantizer()
        return self.toolchain.mixed_quantizer(
            scheme.for_quantizer(scheme.default), scheme.preset_of
        )

    @property
    def _sharing(self) -> Step | None:
        return next((step for step in self.plan.steps if step.name == SHARE_SCALES), None)

    def _partitioners(self, quantized: bool) -> list[Any]:
        own = self.plan.context.partitioner or self.toolchain.partitioner(quantized)
        others = [
            plan.context.partitioner or toolchain_of(plan).partitioner(quantized)
            for plan in extras_of(self.plan).fallbacks
        ]
        if others and not all((own, *others)):
            raise PasskitError("In a list of targets, each needs a partitioner. Give one target.")
        return [own, *others] if own else []

    def _to_backend(
        self,
        pipeline: Pipeline,
        program: ExportedProgram,
        inputs: Sequence[Any] | None,
        partitioners: Sequence[Any],
        edges: IntegerEdges | None = None,
    ) -> tuple[EdgeProgramManager, list[Program]]:
        passes = stages.EdgePasses(pipeline, EDGE_STAGES, inputs)
        passes.snapshots = []
        output, constants = self._output, self._output.constant_methods
        config = self.plan.compile_config(output.compile_config or self.toolchain.compile_config())
        with hooks_paused(), stages.our_errors_unwrapped(), seams_open(pipeline, self.toolchain):
            edge = self.toolchain.lower(
                _copy(program),
                [passes, edges] if edges else [passes],
                partitioners[:1],
                compile_config=config,
                generate_etrecord=output.generate_etrecord,
                **{"constant_methods": dict(constants)} if constants else {},
            )
            # Given a list, ExecuTorch lets each decompose what those before it want whole.
            for partitioner in partitioners[1:]:
                edge = edge.to_backend(partitioner)
        others = map(toolchain_of, extras_of(self.plan).fallbacks)
        remember_toolchains(edge.exported_program(), [self.toolchain, *others])
        return edge, passes.snapshots


def _report(step: Step, shared: Shared, pipeline: Pipeline) -> None:
    verdict = Verdict("verified" if shared.weights else "unchanged", shared.figures)
    record = PassRecord(step.name, step.owner, step.stage, "program", verdict)
    record = replace(record, rewrites=len(shared.weights), remarks=shared.remarks)
    for observer in () if record.is_idle else pipeline.settings.observers:
        observer.before_pass(step)
        observer.after_pass(record)


def _copy(program: ExportedProgram) -> ExportedProgram:
    twin = forks.fork(Program(program))
    forks.generate_code(twin)
    return twin.source
