"""What goes from stage to stage: a model's methods, each as far as it has come."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram

from et_passkit.accuracy.analysis import Analysis
from et_passkit.accuracy.simulation import Carried
from et_passkit.calibration.calibrator import Observed
from et_passkit.contracts.errors import PasskitError
from et_passkit.data.calls import Call
from et_passkit.data.labels import Labels
from et_passkit.data.streams import Feedback
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.quantization.integer_io import IntegerEdges
from et_passkit.quantization.training import Origin
from et_passkit.reporting.records import Remark
from et_passkit.toolchain.parts import Estimate


@dataclass(frozen=True)
class Method:
    """One method and its data. Each stage adds what it has made, and all share their weights.

    Attributes:
        model: As it was captured.
        rewritten: After the pre-quant passes.
        program: What the backend is given: ``rewritten``, or its quantized form.
        checks: A loader's batches for the check that runs unasked, in place of the calibration's.
        labels: Those of ``"calibration"`` and of ``"validation"``.
        shared: For each buffer that it shares with another method, the name that all know it by.
        carried: How the model was called, if its buffers have become ports.
        origin: What the model was trained for, if it comes from `prepare_qat`.
        observed: Between calibration and quantization, the module with its observers.
        unfolded: The quantized graph with float weights, if this lowering quantized it.
        around_edge_passes: The program before and after our edge passes, if they changed it.
        binaries: What its delegates ship as, if they were compiled with other methods'.
        codes: What ``quantized_io`` did.
        crash: Why the result does not load or run.
    """

    name: str
    model: ExportedProgram
    rewritten: ExportedProgram
    program: ExportedProgram
    example: Call
    dynamic_shapes: Any = None
    calibration: Sequence[Call] = ()
    validation: Sequence[Call] | Literal[False] = ()
    checks: Sequence[Call] = ()
    labels: Mapping[str, Labels | None] = field(default_factory=dict)
    feedback: Feedback = field(default_factory=dict)
    shared: Mapping[str, str] = field(default_factory=dict)
    carried: Carried | None = None
    origin: Origin | None = None
    observed: Observed | None = None
    unfolded: Program | None = None
    edge: EdgeProgramManager | None = None
    around_edge_passes: Sequence[Program] = ()
    binaries: Sequence[bytes] = ()
    codes: IntegerEdges | None = None
    on_cpu: Sequence[Remark] = ()
    estimate: Estimate | None = None
    analysis: Analysis | None = None
    crash: str = ""

    @classmethod
    def of(cls, name: str, model: ExportedProgram, example: Call, **data: Any) -> Method:
        return cls(name, model, model, model, example, **data)

    def with_model(self, model: ExportedProgram) -> Method:
        """Before any pass has run, so that every stage is that model."""
        return replace(self, model=model, rewritten=model, program=model)

    @property
    def inputs(self) -> list[Any] | None:
        """The flat example. None stands for the program's own."""
        return pytree.tree_leaves(self.example) or None

    @property
    def batches(self) -> Sequence[Call]:
        return self.calibration or [self.example]


@dataclass(frozen=True)
class Unit:
    """All methods of one model.

    Attributes:
        is_named: The user gave the methods by name, so reports and errors name them.
        notes: What the readers say of how they made the batches.
    """

    methods: Mapping[str, Method]
    is_named: bool = False
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, method: Method) -> Unit:
        return cls({method.name: method})

    def each(self, stage: Callable[[Method, Any], Method], given: Mapping[str, Any]) -> Unit:
        """Take each method through a stage, which also gets what is ``given`` under its name."""
        methods = {}
        for name, method in self.methods.items():
            with naming(name, self.is_named):
                methods[name] = stage(method, given[name])
        return replace(self, methods=methods)


@contextmanager
def naming(method: str, is_named: bool) -> Iterator[None]:
    try:
        yield
    except PasskitError as error:
        error.args = (f"In the method {method}: {error}",) if is_named else error.args
        raise
