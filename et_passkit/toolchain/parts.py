"""The base classes of what a `Part`'s factory gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from executorch.exir import ExecutorchProgramManager
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit.contracts.spec import Context


@dataclass(frozen=True)
class LoweredMethod:
    """One method of a lowered model.

    Attributes:
        program: The edge program, with its delegates.
        serialise: Gives this method alone, as it ships. The ``.pte`` is that result's ``buffer``.
        source: The ATen program that the backend was given, unless it has been changed since.
        inputs: A typical call, flat, as ``program`` takes it.
        earlier: Calls of other methods by name, which leave the state that this one starts from.
            With any, ``serialise`` gives all methods. ``program`` has that state in float.
    """

    name: str
    program: ExportedProgram
    serialise: Callable[[], ExecutorchProgramManager]
    source: ExportedProgram | None = None
    inputs: Sequence[Any] = ()
    earlier: Sequence[tuple[str, Sequence[Any]]] = ()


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
    """A vendor's cost for all delegates of a model. Lower is better.

    Attributes:
        is_timed: It is the time of the whole program, CPU operators included, so it varies.
    """

    value: float
    unit: str
    sram_kib: float | None = None
    operators: Sequence[OperatorCost] = field(default=(), repr=False, compare=False)
    is_timed: bool = False


class _OfContext:
    def __init__(self, context: Context) -> None:
        self.context = context


class _Listener(_OfContext):
    def listening(self) -> AbstractContextManager[Any]:
        """Surrounds the backend's work on one method, to collect what its result does not hold."""
        return nullcontext()


class CostModel(_Listener, ABC):
    """What `measure` reports, and `tune` and ``auto`` go by.

    Attributes:
        is_cheap: It costs little and disturbs nothing, so every `lower` asks it.
        prefers_less_memory: The user has told the compiler that SRAM counts for more than time.
    """

    is_cheap: ClassVar[bool] = False
    prefers_less_memory: bool = False

    @abstractmethod
    def estimate(self, method: LoweredMethod) -> Estimate | None:
        """None if there is nothing to go by, as when nothing was delegated."""


class DelegateSimulator(_Listener, ABC):
    """Runs one backend's delegates, and leaves the operators around them to the runtime.

    Attributes:
        description: Completes "measured on ...".
    """

    description: ClassVar[str] = "a plugin's simulator"

    @abstractmethod
    def run(
        self, delegate: LoweredBackendModule, inputs: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        """Compute one call of a delegate, in a process of its own that is free to abort."""

    def cannot_run(self, delegate: LoweredBackendModule) -> str | None:
        """Why `run` cannot take a delegate here, if there is a reason."""
        return None


class ProgramSimulator(_Listener, ABC):
    """Runs a whole method, as a board does. ``description`` completes "measured on ..."."""

    description: ClassVar[str] = "a plugin's simulator"

    @abstractmethod
    def load(self, method: LoweredMethod) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """A function from flat inputs to the runtime's flat outputs, which keeps the state.

        Both are called in a process of their own that is free to abort.
        """

    def cannot_run(self, method: LoweredMethod) -> str | None:
        """Why `load` cannot take a method here, if there is a reason."""
        return None


class Reader(_OfContext, ABC):
    """Turns files into batches. Unless the user names a reader, their ``suffixes`` decide.

    Attributes:
        options: What the user may set in ``reader_options``, with the defaults.
        is_last_resort: Its files also lie beside other data, so any other reader that fits wins.
        purpose: ``"calibration"`` or ``"validation"``: what it is about to read for.
    """

    suffixes: Collection[str] = ()
    options: Mapping[str, Any] = {}
    is_last_resort: bool = False
    purpose: str = "calibration"

    @abstractmethod
    def read(self, path: Path, program: ExportedProgram, **options: Any) -> Any:
        """An iterable of batches like ``program.example_inputs``, from a file or a folder."""


class Metric(_OfContext, ABC):
    """One number for how a lowered model's outputs compare with the float model's.

    Attributes:
        needs_labels: It is given the labels in place of the float model's outputs.
        higher_is_better: Which side of a limit is good. With None, it is the float model's side.
    """

    needs_labels: bool = False
    higher_is_better: bool | None = None

    @abstractmethod
    def measure(self, expected: Sequence[Any], actual: Sequence[Any]) -> float:
        """Each has one entry for each batch: its outputs, nested as the model gives them."""


@dataclass(frozen=True)
class Loaded:
    """A model, and the arguments of `lower` that go with it.

    Attributes:
        reader_options: Defaults, such as its tokenizer.
        checks: Batches for the check that runs unasked, where there are no data.
        calibration: Makes batches, for a quantizer that gains from data and is given none.
    """

    model: Any
    inputs: Any
    dynamic_shapes: Any = None
    constant_methods: Mapping[str, Any] | None = None
    reader_options: Mapping[str, Any] = field(default_factory=dict)
    checks: Sequence[Any] | None = None
    calibration: Callable[[], Sequence[Any]] | None = None


class Loader(_OfContext, ABC):
    """Gives the model for ``"loader:NAME"``.

    Attributes:
        options: What the user may set in ``model_options``, with the defaults.
    """

    options: Mapping[str, Any] = {}

    @abstractmethod
    def load(self, name: str, is_dynamic: bool, **options: Any) -> Loaded:
        """``is_dynamic`` is the target's `Target.has_dynamic_shapes`."""
