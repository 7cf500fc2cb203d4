"""Measure a lowered program, and name the stage, the layer or the operators that lost the most."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from torch.export import ExportedProgram

from et_passkit.accuracy.classes import changed_inputs, keeps_classes
from et_passkit.accuracy.execution import Function
from et_passkit.accuracy.layers import rank_layers
from et_passkit.accuracy.scoring import Scorer
from et_passkit.accuracy.simulation import RUNTIME, Simulator
from et_passkit.data.calls import spread
from et_passkit.data.streams import Feedback, has_state, in_closed_loop
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.quantization.unrounded import unrounded
from et_passkit.reporting.accuracy import Accuracy, LossStage
from et_passkit.reporting.progress import Progress
from et_passkit.verification import outputs as figures
from et_passkit.verification.evaluator import CannotRun
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.joins import Joins, Parts
from et_passkit.verification.noise import EXACT_DB, noise_of
from et_passkit.verification.outputs import Outputs, worst_db
from et_passkit.verification.work import operations

# Half precision reaches 60 dB, and a well-behaved int8 model 35 to 45. Above this, no stage is at
# fault, and nothing is searched for.
_HEALTHY_DB = 40.0
_ROUNDING_DB = 30.0  # A sound backend may be this far from the fake-quantized graph.
_APPROXIMATING_DB = 20.0  # And this far where it has integer tables for softmax and norms.
_CHEAP_OPERATIONS = 2e10  # Some seconds on the slowest simulator.
# Unasked, such a simulator stops after this much, if every batch is sound as far as it was run.
_BRIEF_OPERATIONS, _SOUND_DB = 4e9, 20.0
# Another simulator takes some seconds to load a model, and up to a gigabyte to hold it.
_SLOW_SECONDS, _MOST_SIMULATORS = 10, 8


class Unmeasurable(Exception):
    """The float model gives nothing to compare with."""


@dataclass(frozen=True)
class Snapshots:
    """One model at each stage of a lowering. They share their weights.

    Attributes:
        compiled: What the backend was given: ``rewritten``, or its quantized form.
        unfolded: The quantized graph with float weights, if this lowering quantized it.
        around_edge_passes: The program before and after our edge passes, if they changed it.
        simulator: Starts the lowered program, or with a reason to skip that, its stand-in.
    """

    model: ExportedProgram
    rewritten: ExportedProgram
    unfolded: Program | None
    compiled: ExportedProgram
    around_edge_passes: Sequence[Program]
    simulator: Callable[..., Simulator]


@dataclass(frozen=True)
class Suspect:
    """A program that a vendor's stage changes by ``gap_db`` on some inputs.

    Attributes:
        is_wrong: Over all batches, neither rounding nor a table for a function explains the gap.
    """

    program: ExportedProgram
    inputs: Sequence[Any]
    gap_db: float
    is_before_quantization: bool
    is_wrong: bool


@dataclass
class Analysis:
    """Runs the snapshots on the same batches, and compares each with the float model.

    Attributes:
        is_asked: False for the check that runs unasked, and so must be cheap.
        suspect: After `measure`, what to bisect if the backend lost more than rounding explains.
    """

    snapshots: Snapshots
    batches: Sequence[Sequence[Any]]
    is_validated: bool
    is_asked: bool
    progress: Progress
    scorer: Scorer = field(default_factory=Scorer)
    feedback: Feedback = field(default_factory=dict)
    suspect: Suspect | None = None
    _is_stream: bool = False
    _operations: float = 0
    _parts: Mapping[int, Parts] = field(default_factory=dict)
    _nested: tuple[Sequence[Any], ...] = ()

    def measure(self) -> Accuracy:
        """Raises `ToolError` if the program does not load or run."""
        snapshots = self.snapshots
        self._is_stream = is_stream = has_state(Program(snapshots.model), self.feedback)
        if not self.is_asked:
            self._operations = operations(Eager(Program(snapshots.model)), self.batches[0])
            count = self._batches_within(_CHEAP_OPERATIONS)
            self.batches = self.batches[:count] if is_stream else spread(self.batches, count)
        try:
            model = Eager(Program(snapshots.model))
            expected = self._run(model, "the float model")
            rewritten = self._run(Eager(Program(snapshots.rewritten)), "the rewritten model")
            compiled = rewritten
            if snapshots.unfolded:
                compiled = self._run(Eager(Program(snapshots.compiled)), "the quantized model")
        except CannotRun as error:
            self._simulate([], [])
            raise Unmeasurable(f"PyTorch cannot run the model: {error}") from error
        if model.is_random:
            self._simulate([], [])
            raise Unmeasurable("the model draws random numbers")
        self._parts = parts = Joins(Program(snapshots.model)).parts(self.batches)
        simulator, actual = self._simulate(expected, compiled)
        self.batches, expected, rewritten, compiled = (
            run[: len(actual)] for run in (self.batches, expected, rewritten, compiled)
        )

        tree = snapshots.model.call_spec.out_spec
        outputs = figures.compare(expected, actual, tree, parts)
        nested = (
            [pytree.tree_unflatten(flat, tree) for flat in side] for side in (expected, actual)
        )
        self._nested = exact, found = tuple(nested)
        scores = self.scorer.scores(exact, found)
        is_alike = figures.lowest_db(outputs) > -EXACT_DB  # Else it has NaN, or other shapes.
        has_changes = (
            is_alike and self.is_validated and figures.top1_agreement(outputs) not in (None, 1)
        )
        labels, late = self.scorer.labels, -(len(expected) // 4)
        stages: dict[LossStage, float] = {"passes": worst_db(expected, rewritten, parts)}
        if snapshots.unfolded:
            stages["quantization"] = worst_db(expected, compiled, parts)
        if simulator.is_simulated:
            stages["backend"] = worst_db(expected, actual, parts)
        return Accuracy(
            sqnr_db=figures.lowest_db(outputs),
            cosine=figures.worst_cosine(outputs),
            top1_agreement=figures.top1_agreement(outputs),
            ran_on=simulator.ran_on,
            is_simulated=simulator.is_simulated,
            is_validated=self.is_validated,
            batches=len(self.batches),
            stages=stages,
            lost_in=self._culprit(stages, figures.chance_db(outputs), rewritten, compiled, actual),
            outputs=tuple(outputs),
            metrics={s.name: s.lowered for s in scores if s.name in self.scorer.asked},
            scores=scores,
            changed=changed_inputs(self.batches, exact, found, labels) if has_changes else (),
            keeps_classes=is_alike and keeps_classes(outputs, exact, found),
            late_sqnr_db=worst_db(expected[late:], actual[late:]) if is_stream and late else None,
        )

    def room_db(self) -> float:
        """After `measure`: by how much the error could grow before a metric misses its limit."""
        return self.scorer.room_db(*self._nested)

    def with_layers(self, accuracy: Accuracy) -> Accuracy:
        if self.snapshots.unfolded is None:
            return accuracy
        layers = rank_layers(self.snapshots.unfolded, self.batches, self.progress)
        return replace(accuracy, layers=layers)

    def _run(self, function: Function, what: str) -> Outputs:
        outputs, function = [], in_closed_loop(function, self.feedback)
        for done, batch in enumerate(self.batches):
            self.progress(f"Running {what}", done, len(self.batches))
            outputs.append(function(batch))
        return outputs

    def _simulate(self, expected: Outputs, compiled: Outputs) -> tuple[Simulator, Outputs]:
        """Unasked, the outputs may be those of the first batches alone."""
        with self.snapshots.simulator() as simulator:
            if not simulator.is_simulated:
                return simulator, compiled
            if simulator.ran_on == RUNTIME or self.is_asked:
                return simulator, self._run_on(simulator, self.batches)
            if self._operations <= _CHEAP_OPERATIONS:
                return simulator, self._run_briefly(simulator, expected, compiled)
        return self.snapshots.simulator("the model is too large to simulate unasked"), compiled

    def _run_briefly(self, simulator: Simulator, expected: Outputs, compiled: Outputs) -> Outputs:
        """Stop early while all is sound. A stream runs to its end, since its error may grow."""

        def is_sound(found: Outputs) -> bool:
            return worst_db(expected[: len(found)], found, self._parts) >= _SOUND_DB

        count = self._batches_within(_BRIEF_OPERATIONS)
        if self._is_stream or count >= len(expected) or not is_sound(compiled):
            return self._run_on(simulator, self.batches)
        if is_sound(first := self._run_on(simulator, self.batches[:count])):
            return first
        return [*first, *self._run_on(simulator, self.batches[count:])]

    def _batches_within(self, operations: float) -> int:
        return max(int(operations / max(self._operations, 1)), 1)

    def _run_on(self, simulator: Simulator, batches: Sequence[Sequence[Any]]) -> Outputs:
        """A simulator uses one core. If it is slow and keeps no state, others share the batches."""
        if self.feedback:
            return self._run(lambda inputs: simulator.run(inputs)[1], "the lowered program")
        label, total, started = "Running the lowered program", len(batches), time.monotonic()
        self.progress(label, 0, total)
        outputs = [simulator.run(batches[0])[1]]
        is_slow = (time.monotonic() - started) * (total - 1) > _SLOW_SECONDS
        is_shared = is_slow and not Program(self.snapshots.compiled).mutated
        count = min(os.cpu_count() or 1, _MOST_SIMULATORS, total - 1) if is_shared else 1
        with ExitStack() as stack:
            threads = ThreadPoolExecutor(count)
            stack.callback(threads.shutdown, wait=False, cancel_futures=True)
            others = [stack.enter_context(self.snapshots.simulator()) for _ in range(count - 1)]
            simulators = itertools.cycle([simulator, *(s for s in others if s.is_simulated)])
            for _, found in threads.map(Simulator.run, simulators, batches[1:]):
                self.progress(label, len(outputs), total)
                outputs.append(found)
        return outputs

    def _culprit(
        self,
        stages: Mapping[LossStage, float],
        chance_db: float,
        rewritten: Outputs,
        compiled: Outputs,
        actual: Outputs,
    ) -> LossStage:
        """The stage that adds the most noise, unless that came from passes which ran inside it."""
        noise = [0.0, *map(noise_of, stages.values())]
        added = dict(zip(stages, (b - a for a, b in itertools.pairwise(noise)), strict=True))
        # Where quantization has left much noise, another rounding alone may double it.
        if stages.get("quantization", math.inf) - stages.get("backend", -math.inf) < chance_db:
            del added["backend"]
        stage, snapshots = max(added, key=added.__getitem__), self.snapshots
        if stage == "passes" or stages[stage] > _HEALTHY_DB:
            return stage

        def explains(before: Outputs, after: Outputs) -> bool:
            return noise_of(worst_db(before, after, self._parts)) > added[stage] / 2

        if stage == "quantization":
            assert snapshots.unfolded is not None
            prepared = self._run(unrounded(snapshots.unfolded), "the quantizer's float graph")
            if not explains(rewritten, prepared):
                return stage
            self.suspect = self._suspect(snapshots.rewritten, rewritten, prepared, True)
            return "backend"
        try:
            around = [self._run(Eager(p), "the edge program") for p in snapshots.around_edge_passes]
            if around and explains(*around):
                return "passes"
        except CannotRun:  # A pass has made an operator that only the backend has.
            pass
        suspect = self._suspect(snapshots.compiled, compiled, actual, False)
        self.suspect = suspect if suspect.gap_db < _ROUNDING_DB else None
        return stage

    def _suspect(
        self, program: ExportedProgram, before: Outputs, after: Outputs, is_early: bool
    ) -> Suspect:
        gaps = [worst_db([old], [new]) for old, new in zip(before, after, strict=True)]
        limit_db = _APPROXIMATING_DB if Program(program).is_quantized else _ROUNDING_DB
        whole = figures.compare(before, after)  # Of a few values, one code can be much.
        is_wrong = figures.lowest_db(whole) + figures.chance_db(whole) < limit_db
        return Suspect(program, self.batches[gaps.index(min(gaps))], min(gaps), is_early, is_wrong)
