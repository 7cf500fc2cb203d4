"""Weigh each move on the fake-quantized graph, and find the cheapest mix within some noise."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from et_passkit.calibration.rounding import Rounder, grams_for
from et_passkit.calibration.statistics import Watch, gather
from et_passkit.calibration.weights import Rounded, Weight
from et_passkit.contracts.spec import INT8
from et_passkit.engine.program import Program
from et_passkit.planning.saved import SavedLayer, SavedMix
from et_passkit.precision.counting import Counts
from et_passkit.precision.groups import Group, groups_of, merged
from et_passkit.precision.moves import Mix, Move, best_moves
from et_passkit.precision.preview import Preview
from et_passkit.quantization.layers import spelled
from et_passkit.quantization.scheme import Scheme
from et_passkit.reporting.progress import Progress
from et_passkit.toolchain.parts import OperatorCost
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.work import operations

Batches = Sequence[Sequence[Any]]

_LEVELS = (63, 47, 31, 23, 15, 11, 7, 5, 3)
_ALL_LEVELS = 127
_PROBED_LEVELS = 15  # The noise of the others goes with the square of their step.
# Work is counted, not timed, so that a busy machine finds the same. These take one core about a
# minute for weighing all moves, and six seconds for one mix.
_MOST_FOR_MOVES, _MOST_FOR_A_MIX = 3e12, 3e11
_MOST_BATCHES_FOR_A_MOVE = 4
_BISECTIONS = 7
_WORTHWHILE = 0.002  # The share of all cost that a group's weights must be able to save.


class Planner:
    """The moves away from ``start``, a scheme whose default is either int8 or the wide preset.

    Args:
        unfolded: The graph in int8, with its float weights.
        costs: Those of ``start``, if the vendor gives them.
        widens: The target's ``widens_results``.
    """

    def __init__(
        self,
        start: Scheme,
        unfolded: Program,
        calibration: Batches,
        validation: Batches,
        costs: Sequence[OperatorCost],
        widens: bool,
        progress: Progress,
    ) -> None:
        self.start, self._progress = start, progress
        self.is_wide, first = start.default != INT8, validation[0]
        counts = Counts(unfolded, first, self.is_wide)
        costs = costs or counts.costs
        self.cost = sum(cost.value for cost in costs)
        work = operations(Eager(unfolded), first)
        groups = groups_of(unfolded, first, start.overrides, costs)
        runs = len(groups) * self.is_wide + sum(map(self._is_worth_coarsening, groups))
        share = _MOST_FOR_MOVES / (work * max(runs, 1))
        self.groups = merged(groups, int(len(groups) * share)) if share < 1 else groups
        self._few = min(max(int(share), 1), _MOST_BATCHES_FOR_A_MOVE, len(validation))
        self._many = min(max(int(_MOST_FOR_A_MIX / work), self._few), len(validation))
        self._preview = Preview(unfolded, validation[: self._many], widens)
        self._conversions = counts.conversions(self.groups, self.cost, widens)
        self._overridden = set(filter(start.overrides.at, unfolded.nodes()))
        self._coarse = [group for group in self.groups if self._is_worth_coarsening(group)]
        has_moves = self.is_wide or self._coarse
        watched = [weight for group in self.groups for weight in group.weights if has_moves]
        progress("Watching the layers' inputs", 0, 1)
        grams = grams_for(watched)
        gather(unfolded, [Watch(grams)] if grams else [], calibration, {})
        self._rounders = {layer: Rounder(gram) for layer, gram in grams.items()}
        self._rounded = functools.cache(self._round)
        self._weight_share = functools.cache(_weight_share)
        self.noise = functools.cache(self._noise)
        self.moves = list(self._weigh())

    def best(self, allowance: float) -> tuple[Move, ...]:
        """The moves that save the most, where their noises add up to ``allowance`` at most."""
        return best_moves(self.moves, self._conversions, allowance)

    def within(self, limit: float) -> tuple[Move, ...]:
        """The moves that save the most, and keep the graph's noise below ``limit``."""
        room = limit - self.noise(())
        best: tuple[Move, ...] = ()
        # Errors do not quite add up, so the allowance for their sum is searched for.
        low, high = room / 16, room * 4
        for done in range(_BISECTIONS if room > 0 and self.moves else 0):
            self._progress("Trying mixes", done, _BISECTIONS)
            moves = self.best(middle := math.sqrt(low * high))
            if self.noise(moves) <= limit:
                best, low = max(best, moves, key=self.saving), middle
            else:
                high = middle
        return best

    def saving(self, moves: Sequence[Move]) -> float:
        mix = Mix.of(moves)
        saved = (
            group.saving(group in mix.narrowed, self._weight_share(group, mix.levels.get(group)))
            for group in self.groups
        )
        return sum(saved) - mix.converting(self._conversions)

    def saved(self, moves: Sequence[Move], holds_out: bool) -> SavedMix:
        mix = Mix.of(moves)
        layers = sorted({spelled(layer) for group in mix.narrowed for layer in group.layers})
        levels = {w.name: n for group, n in self._levels(mix).items() for w in group.weights}
        narrow = tuple(SavedLayer(*layer, INT8) for layer in layers)
        return SavedMix(self.start.default, holds_out, narrow, dict(sorted(levels.items())))

    def _noise(self, moves: tuple[Move, ...]) -> float:
        mix = Mix.of(moves)
        narrow = _nodes(self._in_int8(mix)) | self._overridden
        return self._preview.noise(narrow, _values(self._weights(mix)), self._many)

    def _weigh(self) -> Iterator[Move]:
        narrowed = self.groups if self.is_wide else []
        total = len(narrowed) + len(self._coarse)
        for done, group in enumerate(narrowed):
            self._progress("Weighing layers", done, total)
            noise = self._alone(group, _ALL_LEVELS, _nodes([group]))
            yield Move(group, None, noise, group.saving(True, 1))
        for done, group in enumerate(self._coarse, len(narrowed)):
            self._progress("Weighing layers", done, total)
            probed = self._alone(group, _PROBED_LEVELS, set())
            for levels in _LEVELS:
                noise = probed * (_PROBED_LEVELS / levels) ** 2
                saving = group.saving(False, self._weight_share(group, levels))
                yield Move(group, levels, noise, saving)

    def _alone(self, group: Group, levels: int, narrow: set[Node]) -> float:
        weights = _values((weight, self._rounded(weight, levels)) for weight in group.weights)
        return self._preview.noise(narrow, weights, self._few)

    def _is_worth_coarsening(self, group: Group) -> bool:
        return group.waits_for_weights and group.saving(False, 0) > _WORTHWHILE * self.cost

    def _weights(self, mix: Mix) -> list[tuple[Weight, Rounded]]:
        levels = self._levels(mix).items()
        return [(w, self._rounded(w, count)) for group, count in levels for w in group.weights]

    def _levels(self, mix: Mix) -> dict[Group, int]:
        """Compensated rounding also gives the other int8 layers less noise, at no cost."""
        rounded = self._in_int8(mix) if mix != Mix() else []
        return {**dict.fromkeys(rounded, _ALL_LEVELS), **mix.levels}

    def _in_int8(self, mix: Mix) -> list[Group]:
        return [group for group in self.groups if group in mix.narrowed or not self.is_wide]

    def _round(self, weight: Weight, levels: int) -> Rounded:
        return self._rounders[weight.layer].round(weight, weight.steps_for(levels))


def _nodes(groups: Iterable[Group]) -> set[Node]:
    return {node for group in groups for node in group.nodes}


def _values(weights: Iterable[tuple[Weight, Rounded]]) -> dict[Node, torch.Tensor]:
    return {weight.quantize: rounded.values for weight, rounded in weights}


def _weight_share(group: Group, levels: int | None) -> float:
    """How far a compressor shrinks the weights, going by the entropy of their codes."""
    if levels is None:
        return 1.0
    before = sum(_bits(weight, weight.steps) for weight in group.weights)
    return sum(_bits(w, w.steps_for(levels)) for w in group.weights) / before if before else 1.0


def _bits(weight: Weight, steps: torch.Tensor) -> float:
    codes = (weight.values.flatten(1) / steps[:, None]).round().long().flatten()
    shares = (codes - codes.min()).bincount() / codes.numel()
    return float(torch.special.entr(shares).sum()) / math.log(2) * codes.numel()
