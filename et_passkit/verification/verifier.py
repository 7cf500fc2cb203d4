"""Compare a program with what a pass made of it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine.comparison import Difference
from et_passkit.engine.ops import is_tensor, spelling, value
from et_passkit.engine.program import Program
from et_passkit.engine.provenance import locate
from et_passkit.engine.sizes import dim_order
from et_passkit.records import Verdict
from et_passkit.verification import tolerance
from et_passkit.verification.blame import first_difference
from et_passkit.verification.interpreter import CannotRun, Hook, Interpreter, Result, Trace
from et_passkit.verification.samples import EXAMPLE, Sample, sample_groups
from et_passkit.verification.structure import structural_fault

_NOISE_MARGIN = 4


class Mismatch(Exception):
    """The program after a pass is broken, or means something else."""

    def __init__(self, description: str, node: Node | None = None) -> None:
        super().__init__(description)
        self.node = node


class Verifier:
    """Checks consecutive passes on one program. Each result is the next pass's baseline.

    ``meanings`` say what annotations stand for in delegate scope.
    """

    def __init__(self, example: tuple[Any, ...], meanings: Sequence[Hook] = ()) -> None:
        self._example = example
        self._meanings = meanings
        self._program: Program | None = None
        self._baseline: list[tuple[Sample, Trace]] = []
        self._gaps: list[str] = []

    def check(self, difference: Difference, changes_interface: bool = False) -> Verdict:
        """The verdict on a pass, unless it raises `Mismatch`."""
        before, after = difference.before, difference.after
        if fault := structural_fault(before, after):
            raise Mismatch(f"the program is malformed: {fault}")
        if self._program is not before:
            self._establish(before)
        if not self._baseline:
            return Verdict("unchecked", self._gaps[0])

        exact = tolerance.same_arithmetic(before, after)
        traces = []
        for sample, expected in self._baseline:
            comparison = _Comparison(difference, self._meanings, sample, expected, exact)
            traces.append((sample, comparison.run(changes_interface)))
        self._program, self._baseline = (None, []) if changes_interface else (after, traces)
        if not any(_has_numbers(trace) for _, trace in traces):
            return Verdict("unchecked", "the program gives only NaN on every input tried")
        how = "exact" if exact else "within rounding"
        return Verdict("verified", "; ".join([f"{how} on {len(traces)} inputs", *self._gaps]))

    def _establish(self, program: Program) -> None:
        self._program, self._baseline, self._gaps = program, [], []
        interpreter = Interpreter(program, self._meanings)
        for group in sample_groups(program, self._example):
            gap = "a dynamic size has no second value that the program accepts"
            for sample in group:
                try:
                    self._baseline.append((sample, interpreter.trace(sample)))
                    break
                except CannotRun as error:
                    gap = str(error) if sample.label == EXAMPLE else f"not run on {sample.label}"
            else:
                self._gaps.append(gap)


@dataclass
class _Comparison:
    difference: Difference
    meanings: Sequence[Hook]
    sample: Sample
    expected: Trace
    exact: bool
    _noisy: list[dict[tuple[int, str], Any]] = field(default_factory=list)

    def run(self, changes_interface: bool) -> Trace:
        after = self.difference.after
        sample = self.sample.as_declared_by(after) if changes_interface else self.sample
        try:
            actual = Interpreter(after, self.meanings).trace(sample)
        except CannotRun as error:
            raise self._mismatch(str(error), error.node) from error
        for call, name, old, new in self._results(self.expected, actual):
            what = name if call == 0 else f"{name} in call {call + 1}"
            if problem := _form_problem(old, new, changes_interface):
                raise self._mismatch(f"{what} {problem}", new.node)
            if isinstance(old.value, torch.Tensor) and (
                found := self._excess(call, name, old, new)
            ):
                raise self._wrong_values(f"{what} differs {found}", new.node)
        self._check_nodes(actual)
        return actual

    def _results(self, old: Trace, new: Trace) -> Iterator[tuple[int, str, Result, Result]]:
        """State that only one side changes is compared with its initial value."""
        for call in range(max(len(old.calls), len(new.calls))):
            one, other = (trace.calls[min(call, len(trace.calls) - 1)] for trace in (old, new))
            for name in sorted(one.keys() | other.keys()):
                yield call, name, *(side.get(name) or self._initial(name) for side in (one, other))  # type: ignore[misc]

    def _initial(self, name: str) -> Result:
        kind, key = name.split(" ", 1)
        if kind == "input":
            return Result(self.sample.values[int(key)])
        before = self.difference.before
        readers = (node for node in before.graph.nodes if before.state_name(node) == key)
        return Result(next((before.stored(node).detach() for node in readers), None))

    def _excess(self, call: int, name: str, old: Result, new: Result) -> tolerance.Excess | None:
        if torch.equal(old.value, new.value):
            return None
        if self.exact:
            found = tolerance.excess(old.value, new.value, 0)
            if found and all((call, name) in side for side in self._dense):
                return tolerance.excess(self._dense[0][call, name], self._dense[1][call, name], 0)
            return found
        allowed = tolerance.rounding_allowance(old.value, old.node)
        if self.sample.label != EXAMPLE:  # Where our own inputs overflowed, nothing was promised.
            allowed = torch.where(old.value.isfinite(), allowed, torch.inf)
        margins = itertools.chain([0], self._sensitivities(call, name, old))
        for margin in margins:
            if not (found := tolerance.excess(old.value, new.value, allowed + margin)):
                break
        return found

    def _sensitivities(self, call: int, name: str, old: Result) -> Iterator[torch.Tensor]:
        """How far rounding alone has moved a result, after each noisy run. One is often enough."""
        spread = torch.zeros(old.value.shape, dtype=torch.float64)
        for trial, noise in enumerate(self._noises):
            if trial == len(self._noisy):
                hooks = [*self.meanings, noise]
                self._noisy.append(self._values(Interpreter(self.difference.before, hooks)))
            moved = self._noisy[trial].get((call, name))
            if moved is not None and moved.shape == old.value.shape:
                spread = spread.maximum(tolerance.distance(old.value, moved))
            typical = spread[spread.isfinite()].square().mean().sqrt().nan_to_num()
            yield _NOISE_MARGIN * (spread + typical) if old.value.is_floating_point() else spread

    @functools.cached_property
    def _noises(self) -> list[Hook]:
        replaced = list(filter(tolerance.rounds, self.difference.removed()))
        return tolerance.rounding_noises(replaced or list(self.difference.before.nodes()))

    @functools.cached_property
    def _dense(self) -> list[dict[tuple[int, str], Any]]:
        sides = self.difference.before, self.difference.after
        return [self._values(Interpreter(side, self.meanings, dense=True)) for side in sides]

    def _values(self, interpreter: Interpreter) -> dict[tuple[int, str], Any]:
        try:
            calls = interpreter.trace(self.sample).calls
        except CannotRun:
            return {}
        return {(i, name): r.value for i, call in enumerate(calls) for name, r in call.items()}

    def _check_nodes(self, actual: Trace) -> None:
        pairs, after = self.difference.pairs, self.difference.after
        for node, problem in actual.stale.items():
            known = {(old.target, said) for old, said in self.expected.stale.items()}
            if pairs.get(node) not in self.expected.stale and (node.target, problem) not in known:
                raise self._mismatch(f'meta["val"] {problem}', node)
        on_runtime = after.is_edge and after.scope == "program"
        if on_runtime and len(actual.misread) > len(self.expected.misread):
            fresh = (
                node for node in actual.misread if pairs.get(node) not in self.expected.misread
            )
            raise self._mismatch(
                "a view now reads a tensor that is not in row-major order, so the runtime, which "
                "only reinterprets bytes, would give wrong values",
                min(fresh, key=str),
            )

    def _wrong_values(self, description: str, node: Node | None) -> Mismatch:
        if node is None:
            return self._mismatch(description, None)
        first, amount = first_difference(
            self.difference, self.meanings, self.sample, node, self.exact
        )
        return self._mismatch(description, first, "" if first is node else amount)

    def _mismatch(self, description: str, node: Node | None, amount: str = "") -> Mismatch:
        text = f"on {self.sample.label}, {description}"
        if node is not None:
            place = " at ".join(map(str, filter(None, (spelling(node), locate(node)))))
            text += f". The first node that differs is {node.name} ({place}) {amount}".rstrip()
        return Mismatch(text, node)


def _form_problem(old: Result, new: Result, changes_interface: bool) -> str | None:
    before, after = old.value, new.value
    if not (isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)):
        return None if repr(before) == repr(after) else f"is {after!r} instead of {before!r}"
    if before.dtype != after.dtype:
        return f"has dtype {after.dtype} instead of {before.dtype}"
    if before.shape != after.shape:
        return f"has shape {list(after.shape)} instead of {list(before.shape)}"
    if aliases := new.aliases - old.aliases:
        return f"now shares memory with {' and '.join(sorted(aliases))}"
    # Eager kernels may pick other strides than export did, and the runtime goes by export's.
    declared = dim_order(value(old.node)) if old.node and is_tensor(old.node) else old.order
    now, *known = (
        [axis for axis in order if before.shape[axis] > 1]
        for order in (new.order, old.order, declared)
    )
    if now not in known and not changes_interface:
        return f"has dim order {new.order} instead of {old.order}"
    return None


def _has_numbers(trace: Trace) -> bool:
    found = [result.value for result in trace.calls[0].values()]
    return not found or any(
        not isinstance(item, torch.Tensor) or not item.numel() or not item.isnan().all()
        for item in found
    )
