"""`CalibratedPass`, and what it is told about the lowering that it runs in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor
from torch.fx import Node

from et_passkit.calibration.weights import Weight, weights_of
from et_passkit.data.calls import is_held_out
from et_passkit.engine import Draft, Program
from et_passkit.quantization.pt2e import ALSO_OBSERVED_AS, OBSERVED_AS
from et_passkit.quantization.scheme import Scheme
from et_passkit.quantization.unrounded import unrounded
from et_passkit.verification.evaluator import Semantics
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.outputs import worst_db

Seen = TypeVar("Seen")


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
class Calibration:
    """What the user chose for each layer, and a way to try a change on the data."""

    _scheme: Scheme | None
    _floats: Mapping[str, Tensor]
    _batches: Callable[[], Sequence[Sequence[Any]]]
    _expected: list[list[Any]] = field(default_factory=list)

    def batches(self) -> Sequence[Sequence[Any]]:
        """The flat inputs of a few batches that the pass learns from."""
        return self._batches()

    def preset_of(self, node: Node) -> str | None:
        """None if the user gave a Quantizer of their own."""
        return self._scheme.preset_of(node) if self._scheme else None

    def weights(self, program: Program) -> list[Weight]:
        """Those of a quantized graph that have a scale for each channel, and one reader."""
        return list(weights_of(program, self._floats))

    def levels_of(self, weight: Weight) -> int | None:
        """The largest code, if ``auto`` or a saved plan has chosen one."""
        return self._scheme.levels.get(weight.name) if self._scheme else None

    def observe_as(self, node: Node, function: Callable[[Tensor], Tensor]) -> None:
        """Show the quantizer's observers ``function(x)`` for this input of the float graph."""
        node.meta[OBSERVED_AS] = function

    def observe_also(self, node: Node, function: Callable[[Tensor], Tensor]) -> None:
        """Show them the data once more, with ``function(x)`` for this input of the float graph."""
        node.meta[ALSO_OBSERVED_AS] = function

    def sqnr_db(self, program: Program, values: Mapping[Node, Tensor]) -> float:
        """Of a quantized graph in which some nodes have other values, on batches of the pass's."""
        batches = self._batches()
        if not self._expected:
            self._expected.extend(map(unrounded(program, self._floats), batches))
        run = Eager(program, Semantics().with_hook(lambda node, _, found: values.get(node, found)))
        return worst_db(self._expected, list(map(run, batches)))
