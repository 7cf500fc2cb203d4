"""Compare the two programs of a change on one sample."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine.ops import is_tensor, op_name, spelling, value
from et_passkit.engine.provenance import locate
from et_passkit.engine.sizes import dim_order
from et_passkit.verification import arithmetic, tolerance
from et_passkit.verification.blame import first_difference
from et_passkit.verification.change import Change
from et_passkit.verification.evaluator import CannotRun, NoKernel, Semantics
from et_passkit.verification.interpreter import Result, Trace, trace
from et_passkit.verification.rounding import RoundingAnalysis, Unexplained, allowance
from et_passkit.verification.samples import Sample


class Mismatch(Exception):
    """The program after a pass is broken, or means something else."""

    def __init__(self, description: str, node: Node | None = None) -> None:
        super().__init__(description)
        self.node = node


class WrongValues(Mismatch):
    """The program after a pass is well-formed, and computes something else."""


@dataclass
class Comparison:
    """``expected`` is the trace of the old program on the sample."""

    change: Change
    semantics: Semantics
    sample: Sample
    expected: Trace

    def run(self) -> Trace:
        """The trace of the new program. Raises `Mismatch`, or `NoKernel`."""
        after = self.change.difference.after
        if self.change.spec.changes_interface:
            self.sample = self.sample.as_declared_by(after)
        try:
            actual = trace(after, self.semantics, self.sample, audits=True)
        except NoKernel:
            raise
        except CannotRun as error:
            raise self._mismatch(str(error), error.node) from error
        for call, name, old, new in self._results(actual):
            if self._has_other_size_by_rounding(old, new):
                continue
            if problem := self._form_problem(old, new):
                raise self._mismatch(f"{_described(name, call)} {problem}", new.node)
            if isinstance(old.value, torch.Tensor) and not torch.equal(old.value, new.value):
                self._check_values(call, name, old, new, actual)
        self._check_nodes(actual)
        return actual

    def _results(self, actual: Trace) -> Iterator[tuple[int, str, Result, Result]]:
        """State that only one side changes is compared with its initial value."""
        sides = self.expected.calls, actual.calls
        for call in range(max(map(len, sides))):
            old, new = (calls[min(call, len(calls) - 1)] for calls in sides)
            for name in sorted(old.keys() | new.keys()):
                initial = functools.partial(self._initial, name)
                yield call, name, old.get(name) or initial(), new.get(name) or initial()

    def _initial(self, name: str) -> Result:
        kind, key = name.split(" ", 1)
        if kind == "input":
            return Result(self.sample.values[int(key)])
        before = self.change.difference.before
        readers = (node for node in before.graph.nodes if before.state_name(node) == key)
        return Result(next((before.stored(node).detach().flatten() for node in readers), None))

    def _check_values(self, call: int, name: str, old: Result, new: Result, actual: Trace) -> None:
        on_both_sides = all(
            call < len(side.calls) and name in side.calls[call] for side in (self.expected, actual)
        )
        if self.change.is_exact:
            found = tolerance.violation(old.value, new.value, 0)
            if found and on_both_sides and self._row_major:
                values = (side.calls[call][name].value for side in self._row_major)
                found = tolerance.violation(next(values), next(values), 0)
        else:
            # A stated error is enforced where it is made, which only the analysis looks at.
            allowed = allowance(self.change, self.sample, old.value, False, is_replaced=False)
            found = tolerance.violation(old.value, new.value, allowed)
            if found and on_both_sides:
                is_explained, rest = self._analysis
                if rest:
                    call, name, found = rest.call, rest.name, rest.violation
                    new = actual.calls[call][name]
                found = None if is_explained else found
        if found:
            raise self._wrong_values(f"{_described(name, call)} differs {found}", new.node)

    @functools.cached_property
    def _analysis(self) -> tuple[bool, Unexplained | None]:
        return RoundingAnalysis(self.change, self.semantics, self.sample).explains()

    @functools.cached_property
    def _row_major(self) -> list[Trace]:
        difference, semantics = self.change.difference, self.semantics
        semantics = semantics.with_kernel(arithmetic.row_major)
        try:
            return [
                trace(side, semantics, self.sample)
                for side in (difference.before, difference.after)
            ]
        except CannotRun:
            return []

    def _has_other_size_by_rounding(self, old: Result, new: Result) -> bool:
        """The size of a ``nonzero`` depends on values, and so on their last bits."""
        both = (old.value, new.value)
        if self.change.is_exact or not all(isinstance(item, torch.Tensor) for item in both):
            return False
        is_resized = old.value.shape != new.value.shape and old.value.dtype == new.value.dtype
        return is_resized and old.value.dim() == new.value.dim() and self._analysis[0]

    def _form_problem(self, old: Result, new: Result) -> str | None:
        before, after = old.value, new.value
        if not (isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)):
            return None if repr(before) == repr(after) else f"is {after!r} instead of {before!r}"
        if before.dtype != after.dtype:
            return f"has dtype {after.dtype} instead of {before.dtype}"
        if before.shape != after.shape:
            return f"has shape {list(after.shape)} instead of {list(before.shape)}"
        if aliases := new.aliases - old.aliases:
            return f"now shares memory with {' and '.join(sorted(aliases))}"
        # to_edge turns views into copies, so strides before it say little about those that ship.
        if self.change.spec.changes_interface or not self.change.difference.after.is_edge:
            return None
        if not old.order:  # State has none.
            return None
        # Eager kernels may pick other strides than export did, and the runtime goes by export's.
        declared = dim_order(value(old.node)) if old.node and is_tensor(old.node) else old.order
        now, *known = (
            [axis for axis in order if before.shape[axis] > 1]
            for order in (new.order, old.order, declared)
        )
        return None if now in known else f"has dim order {new.order} instead of {old.order}"

    def _check_nodes(self, actual: Trace) -> None:
        expected, difference = self.expected, self.change.difference
        known = {(old.target, said) for old, said in expected.stale.items()}
        for node, problem in actual.stale.items():
            if (
                difference.pairs.get(node) not in expected.stale
                and (node.target, problem) not in known
            ):
                raise self._mismatch(f'meta["val"] {problem}', node)
        on_runtime = difference.after.is_edge and difference.after.scope == "program"
        if on_runtime and len(actual.strided_views) > len(expected.strided_views):
            fresh = (
                n
                for n in actual.strided_views
                if difference.pairs.get(n) not in expected.strided_views
            )
            raise self._mismatch(
                "a view now reads a tensor that is not in row-major order, so the runtime, which "
                "only reinterprets bytes, would give wrong values",
                min(fresh, key=str),
            )

    def _wrong_values(self, description: str, node: Node | None) -> Mismatch:
        first, amount = node, ""
        if node is not None:
            first, amount = first_difference(self.change, self.semantics, self.sample, node)
        found = self._mismatch(description, first, "" if first is node else amount)
        return WrongValues(str(found), first)

    def _mismatch(self, description: str, node: Node | None, amount: str = "") -> Mismatch:
        text = f"on {self.sample.label}, {description}"
        if node is not None:
            place = " at ".join(map(str, filter(None, (spelling(node), locate(node)))))
            text += f". The first node that differs is {node.name} ({place}) {amount}".rstrip()
        if not self.sample.is_finite:
            text += ". If the pass is meant for finite values, say PassSpec(assumes_finite=True)"
        elif self._moved_quantization():
            text += ". If annotations now stand for q/dq nodes, say how with PassSpec(kernel=...)"
        return Mismatch(text, node)

    def _moved_quantization(self) -> bool:
        added, removed = (
            sum(op_name(node) in ("quantize", "dequantize") for node in nodes)
            for nodes in (self.change.added, self.change.removed)
        )
        return removed > added and not self.change.spec.kernel


def _described(name: str, call: int) -> str:
    return name if call == 0 else f"{name} in call {call + 1}"
