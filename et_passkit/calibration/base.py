"""`CalibratedPass`, and what it is told about the lowering that it runs in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor
from torch.fx import Node

from et_passkit.calibration.referee import MOST_MEASURED
from et_passkit.calibration.sensitivity import sensitivities
from et_passkit.calibration.settled import Settled
from et_passkit.calibration.weights import Weight, weights_of
from et_passkit.contracts.errors import PasskitError, UnfitModel
from et_passkit.data.calls import is_held_out
from et_passkit.data.streams import Feedback
from et_passkit.engine import Draft, Program
from et_passkit.quantization.pt2e import ALSO_OBSERVED_AS, OBSERVED_AS
from et_passkit.quantization.scheme import PRESET, Scheme
from et_passkit.quantization.unrounded import rounding_only_at, unrounded
from et_passkit.verification.abreast import Abreast
from et_passkit.verification.evaluator import Semantics
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.outputs import worst_db

Seen = TypeVar("Seen")

_MOST_PROBED = 16  # Batches. Their gradients tell the channels apart well enough.


class CalibratedPass(ABC, Generic[Seen]):
    """A pass that sees statistics of the calibration data. Name its graph in `PassSpec.calibrated`.

    On the float graph it is verified like any pass. Later, the quantized model's SQNR is measured
    with and without it on batches that it did not learn from, and it is undone if that falls.

    Attributes:
        allowed_loss_db: The fall that is worth what the pass gains, beyond what chance explains.
        keeps_meaning: False for a pass on the float graph that is right only for inputs like the
            data. It is then measured quantized too, in place of being verified.
    """

    allowed_loss_db: float = 0.0
    keeps_meaning: ClassVar[bool] = True

    def learns_from(self, batch: int) -> bool:
        """Whether the statistics see the batch of this index. The others are held out."""
        return not is_held_out(batch)

    @abstractmethod
    def match(self, program: Program, calibration: Calibration) -> Mapping[Node, Seen]:
        """The nodes of interest, each with a fresh `Statistic`, a tuple of them, or None."""

    @abstractmethod
    def run(self, draft: Draft, seen: Mapping[Node, Seen], calibration: Calibration) -> None:
        """Edit the open draft, and count ``draft.rewrites``. ``seen`` has the draft's own nodes."""


@dataclass(frozen=True)
class Conditions:
    """What a lowering asks for. ``scheme`` is None under a Quantizer of the user's, and
    ``settled`` where there is one method.
    """

    scheme: Scheme | None = None
    wide_preset: str | None = None
    has_integer_io: bool = False
    feedback: Feedback = field(default_factory=dict)
    settled: Settled | None = None


@dataclass(frozen=True)
class Calibration:
    """What the user chose for each layer, and a way to try a change on the data."""

    _conditions: Conditions
    _floats: Mapping[str, Tensor]
    _batches: Callable[[int], Sequence[Sequence[Any]]]
    _expected: list[list[Any]] = field(default_factory=list)

    @property
    def wide_preset(self) -> str | None:
        """The chip's, or ``"float"``. None if its quantizer cannot mix presets."""
        return self._conditions.wide_preset

    @property
    def has_integer_io(self) -> bool:
        return self._conditions.has_integer_io

    @property
    def feedback(self) -> Feedback:
        return self._conditions.feedback

    def batches(self, count: int = MOST_MEASURED) -> Sequence[Sequence[Any]]:
        """The flat inputs of the first batches that the pass learns from."""
        return self._batches(count)

    def preset_of(self, node: Node) -> str | None:
        """None if the user gave a Quantizer of their own."""
        scheme = self._conditions.scheme
        return scheme.preset_of(node) if scheme else None

    def set_preset(self, node: Node, preset: str) -> None:
        """For one node of the float graph: ``"float"`` or `wide_preset`. An override wins."""
        node.meta["custom"] = node.meta.get("custom", {}) | {PRESET: preset}

    def refusal(self, message: str) -> PasskitError:
        """Raise it for a model that cannot ship as asked. The user gets the message as it is."""
        return UnfitModel(message)

    def sensitivities(self, program: Program, axes: Mapping[Node, int]) -> dict[Node, Tensor]:
        """In the float graph, for each index along a node's axis: the share of the outputs' power
        that errors of power 1 there would have. Raises if an operator has no gradient.
        """
        return sensitivities(program, axes, self.batches(_MOST_PROBED))

    def abreast(self, program: Program, count: int) -> tuple[Abreast, Abreast]:
        """Some batches side by side in a quantized graph: as the float model, and as it stands."""
        batches, exact = self.batches(count), rounding_only_at(program, ())
        return Abreast(program, batches, exact, self._floats), Abreast(program, batches)

    def weights(self, program: Program) -> list[Weight]:
        """Those of a quantized graph with one reader, and a scale for each channel or group."""
        return list(weights_of(program, self._floats))

    def is_settled(self, weight: Weight) -> bool:
        """Whether an earlier method has rounded this weight, so that it will get the same codes."""
        settled = self._conditions.settled
        return bool(settled and settled.find(weight))

    def levels_of(self, weight: Weight) -> int | None:
        """The largest code, if ``auto`` or a saved plan has chosen one."""
        scheme = self._conditions.scheme
        return scheme.levels.get(weight.name) if scheme else None

    def observe_as(self, node: Node, function: Callable[[Tensor], Tensor]) -> None:
        """Show the quantizer's observers ``function(x)`` for this input of the float graph."""
        node.meta[OBSERVED_AS] = function

    def observe_also(self, node: Node, function: Callable[[Tensor], Tensor]) -> None:
        """Show them the data once more, with ``function(x)`` for this input of the float graph."""
        node.meta[ALSO_OBSERVED_AS] = function

    def sqnr_db(self, program: Program, values: Mapping[Node, Tensor]) -> float:
        """Of a quantized graph in which some nodes have other values, on batches of the pass's."""
        batches = self.batches()
        if not self._expected:
            self._expected.extend(map(unrounded(program, self._floats), batches))
        run = Eager(program, Semantics().with_hook(lambda node, _, found: values.get(node, found)))
        return worst_db(self._expected, list(map(run, batches)))
