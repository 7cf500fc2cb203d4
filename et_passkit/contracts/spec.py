"""How a plugin describes a pass, and what its hooks are told."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any, Literal, get_args

from et_passkit.contracts.errors import PasskitError, unknown

Stage = Literal["pre_quant", "post_quant", "layout"]
Scope = Literal["program", "delegate"]
Calibrated = Literal["float", "observed", "quantized"]
Lazy = str | Callable[..., Any]
"""A callable, or its ``"module:attribute"`` address, imported when it is first needed."""

STAGES: tuple[Stage, ...] = get_args(Stage)
EDGE_STAGES: tuple[Stage, ...] = ("post_quant", "layout")
CALIBRATED: tuple[Calibrated, ...] = get_args(Calibrated)
CORE = "core"
INT8, FLOAT, AUTO = "int8", "float", "auto"  # The values of ``quantizer`` that need no declaring.
_PASS_NAME = re.compile(r"[\w-]+\.[\w-]+")


def resolve(reference: Lazy) -> Any:
    return pkgutil.resolve_name(reference) if isinstance(reference, str) else reference


def canonical(name: str) -> str:
    """A name as we compare it, whatever its letter case and the space around it."""
    return name.strip().casefold()


def canonical_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """One name or several: ``after="a.b"`` must not be read as three letters."""
    return tuple(map(canonical, [names] if isinstance(names, str) else names))


@dataclass(frozen=True)
class Context:
    """What a hook is told. Later releases only add fields.

    Attributes:
        target: The target being planned, which may be another plugin's.
        chip: One of that target's chips, or None when it is unknown.
        partitioner: The partitioner that the plan was made from, if any.
        options: The user's ``target_options``, checked against `Target.options`.
    """

    target: str
    chip: str | None = None
    partitioner: Any = None
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def name(self) -> str:
        """``"target"``, or ``"target:chip"``."""
        return ":".join(filter(None, (self.target, self.chip)))


@dataclass(frozen=True)
class PassSpec:
    """The description of one pass.

    Attributes:
        name: ``<namespace>.<pass>``.
        factory: Gives a `Rewrite`, or anything that ``EdgeProgramManager.transform`` accepts. If it
            has a required parameter for the ``ExportedProgram``, it is given the program.
        after: Passes that must run before this one, where they are in the plan.
        before: Passes that must run after this one, where they are in the plan.
        targets: The targets served. The default is the namespace; ``core`` serves them all.
        summary: One line for listings.
        default: Whether the pass runs unless disabled.
        options: Keyword arguments of the factory, with their defaults. Users may set these.
        scopes: Whether an edge pass runs on whole programs, in delegates, or both.
        emits: Operators outside Core ATen that the pass creates, as ``"aten.name.overload"``.
        meaning: ``meaning(node, operands, value)`` gives what the backend computes for a node
            that this pass annotated, from the value that PyTorch computed.
        changes_interface: The pass changes the dim order of inputs or outputs on purpose.
        tunable: The pass is for speed alone, so `tune` may switch it on or off.
        unless: Passes that make this one pointless. With one of them in the plan, it is off by
            default.
        approximates: The relative error that the pass may make in the values that it replaces.
        assumes_finite: The pass may let NaN or an infinity reach values that it did not reach.
        protects: Keys of ``node.meta``. Other namespaces' rewrites leave nodes with them alone.
        kernel: ``kernel(node, args, kwargs)`` computes, in PyTorch's place, a node that this pass
            made or annotated. For other nodes it gives ``NotImplemented``.
        context: Gives a context manager, inside which the pass is built, run and verified.
        seam: The pass runs inside the backend's ``preprocess``, at this one of `Target.seams`, and
            nowhere else. With ``scopes=["delegate"]`` the default is the first.
        calibrated: For a `CalibratedPass`, the graph that it is given: the float one, the one with
            the quantizer's observers, or the quantized one before its weights are folded.
        remedy: The calibrated pass runs only for a model that quantization has harmed. All such
            passes are tried together, and are kept if held-out batches show a gain.
        takes: For an option whose default does not show its type: a type such as ``int | None``,
            or a function that raises `PasskitError` for a wrong setting.
        takes_quantized: The pre-quant pass is right among q/dq nodes too, so it also runs on a
            model that arrives quantized.
        ports: ``ports(program)`` gives buffers of the captured model. `lower` makes each an input
            and an output with feedback before any pass runs, and the model writes to a clone.
    """

    name: str
    factory: Lazy
    _: KW_ONLY
    after: Sequence[str] = ()
    before: Sequence[str] = ()
    targets: Sequence[str] = ()
    summary: str = ""
    default: bool = True
    options: Mapping[str, Any] = field(default_factory=dict)
    scopes: Sequence[Scope] = ("program", "delegate")
    emits: Sequence[str] = ()
    meaning: Lazy | None = None
    changes_interface: bool = False
    tunable: bool = False
    unless: Sequence[str] = ()
    approximates: float | None = None
    assumes_finite: bool = False
    protects: Sequence[str] = ()
    kernel: Lazy | None = None
    context: Lazy | None = None
    seam: str | None = None
    calibrated: Calibrated | None = None
    remedy: bool = False
    takes: Mapping[str, Any] = field(default_factory=dict)
    takes_quantized: bool = False
    ports: Lazy | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _PASS_NAME.fullmatch(self.name.strip()):
            raise PasskitError(
                f"{self.name!r} is not a pass name. Write <namespace>.<pass>, as in 'acme.fuse'."
            )
        if not (callable(self.factory) or (isinstance(self.factory, str) and ":" in self.factory)):
            raise PasskitError(
                f"The factory of {self.name} is {self.factory!r}. Give a 'module:attribute' "
                "string or a callable."
            )
        object.__setattr__(self, "name", canonical(self.name))
        object.__setattr__(self, "targets", self.targets or self.namespace)
        if self.seam is not None:
            object.__setattr__(self, "seam", canonical(self.seam))
            object.__setattr__(self, "scopes", "delegate")
        for plural in ("after", "before", "targets", "scopes", "unless"):
            object.__setattr__(self, plural, canonical_names(getattr(self, plural)))
        for plural in ("emits", "protects"):
            if isinstance(single := getattr(self, plural), str):
                object.__setattr__(self, plural, (single,))
        bound = self.approximates
        if bound is not None and not (isinstance(bound, Real) and 0 <= bound < 1):
            raise PasskitError(
                f"{self.name} approximates {bound!r}. Give a relative error from 0 to below 1, "
                "such as 0.05 for 5%."
            )
        if bound is not None:  # A relative error says nothing about NaN or an infinity.
            object.__setattr__(self, "assumes_finite", True)
        if not set(self.scopes) <= set(get_args(Scope)):
            raise PasskitError(
                f"The scopes of {self.name} are {self.scopes}. Use 'program', 'delegate' or both."
            )
        if self.calibrated not in (None, *CALIBRATED):
            raise unknown("PassSpec", "calibrated graph", self.calibrated, CALIBRATED)
        if self.remedy and not self.calibrated:
            raise PasskitError(f"{self.name} is a remedy. Name its graph in calibrated=.")

    @property
    def namespace(self) -> str:
        return self.name.partition(".")[0]

    def serves(self, target: str) -> bool:
        return target in self.targets or CORE in self.targets
