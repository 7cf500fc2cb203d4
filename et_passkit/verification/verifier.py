"""Give the verdict on a pass, by running the program before and after it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from et_passkit.engine.program import Program
from et_passkit.reporting.records import Verdict
from et_passkit.verification import tolerance
from et_passkit.verification.change import Change
from et_passkit.verification.comparison import Comparison, Mismatch
from et_passkit.verification.evaluator import CannotRun, EndlessLoop, NoKernel, Semantics
from et_passkit.verification.interpreter import Trace, trace
from et_passkit.verification.probes import Probe, Probes
from et_passkit.verification.quick import Tables
from et_passkit.verification.repeats import shortcut_of
from et_passkit.verification.samples import EXAMPLE, Sample
from et_passkit.verification.structure import structural_fault

# On an input of our making, loops get ten times the iterations of the example, and at least this.
_LOOP_HEADROOM, _FEWEST_ITERATIONS = 10, 1000


@dataclass(frozen=True)
class _Baseline:
    sample: Sample
    trace: Trace


@dataclass(frozen=True)
class _Gap:
    """Why a probe was not run. One that never ends leaves the pass unchecked."""

    reason: str
    is_endless: bool = False


class Verifier:
    """Checks consecutive passes on one program. Each result is the next pass's baseline."""

    def __init__(self, example: tuple[Any, ...], semantics: Semantics) -> None:
        self._example = example
        self._semantics = replace(semantics, tables=Tables())
        self._program: Program | None = None
        self._known: dict[str, _Baseline | _Gap] = {}

    def check(self, change: Change) -> Verdict:
        """The verdict on a pass, unless it raises `Mismatch`."""
        before, after = change.difference.before, change.difference.after
        if fault := structural_fault(before, after):
            raise Mismatch(f"the program is malformed: {fault}")
        if self._program is not before:
            self._program, self._known = before, {}
        probes = Probes(before, self._example, injects=not self._semantics.kernels)
        traces: list[Trace] = []
        gaps: list[_Gap] = []
        later: dict[str, _Baseline | _Gap] = {}
        shortcut = shortcut_of(change.difference)
        for probe in _wanted(probes, change, traces):
            if shortcut.blocks and probe.name != EXAMPLE:
                candidates = (replace(s, left_out=shortcut.nodes) for s in probe.candidates)
                probe = replace(probe, candidates=candidates, is_general=False)
            found = self._baseline(probe, before, traces[0].iterations if traces else 0)
            if isinstance(found, _Gap):
                gaps.append(found)
            else:
                try:
                    traces.append(self._compared(change, found))
                except NoKernel as error:
                    return Verdict("unchecked", str(error))
                found = _Baseline(found.sample, traces[-1])
            if probe.is_general:
                later[probe.name] = found
        if not change.spec.changes_interface:
            self._program, self._known = after, later
        repeats = [f"{shortcut.blocks} repeated blocks ran on the example alone"]
        return _verdict(change, traces, gaps, probes.untried_sizes + repeats[: shortcut.blocks])

    def _compared(self, change: Change, old: _Baseline) -> Trace:
        limit = max(old.sample.loop_limit, _LOOP_HEADROOM * old.trace.iterations)
        sample = replace(old.sample, loop_limit=limit)
        try:
            return Comparison(change, self._semantics, sample, old.trace).run()
        except Mismatch:
            if not sample.left_out:
                raise
        # A pass may move a factor from block to block, which only the whole program shows.
        sample = replace(sample, left_out={})
        whole = trace(change.difference.before, self._semantics, sample, audits=True)
        return Comparison(change, self._semantics, sample, whole).run()

    def _baseline(self, probe: Probe, program: Program, iterations: int) -> _Baseline | _Gap:
        if probe.is_general and probe.name in self._known:
            return self._known[probe.name]
        found: _Baseline | _Gap = _Gap(probe.gap)
        for sample in probe.candidates:
            if not sample.is_example:
                limit = max(_FEWEST_ITERATIONS, _LOOP_HEADROOM * iterations)
                sample = replace(sample, loop_limit=limit)
            try:
                found = _Baseline(sample, trace(program, self._semantics, sample, audits=True))
                break
            except EndlessLoop as error:
                found = _Gap(f"on {sample.label}, {error}", is_endless=True)
                break
            except CannotRun as error:
                found = _Gap(str(error) if sample.is_example else probe.gap)
        if probe.is_general:
            self._known[probe.name] = found
        return found


def _wanted(probes: Probes, change: Change, traces: list[Trace]) -> Iterator[Probe]:
    """``traces`` grows meanwhile. A delegate's made-up input may be an epsilon under a root."""
    yield from probes.of(change)
    if traces and not _has_numbers(traces[0]):
        yield probes.positive()


def _verdict(change: Change, traces: list[Trace], gaps: list[_Gap], untried: list[str]) -> Verdict:
    if not traces:
        return Verdict("unchecked", gaps[0].reason)
    if not any(map(_has_numbers, traces)):
        return Verdict("unchecked", "the program gives only NaN on every input tried")
    how = "exact" if change.is_exact else "within rounding"
    if change.spec.approximates is not None:
        how = "within its stated error"
    agreed = f"{how} on {len(traces)} inputs"
    if endless := next((gap for gap in gaps if gap.is_endless), None):
        return Verdict("unchecked", f"{endless.reason}; {agreed} that end")
    reasons = dict.fromkeys(gap.reason for gap in gaps if gap.reason)
    return Verdict("verified", "; ".join([agreed, *reasons, *untried]))


def _has_numbers(found: Trace) -> bool:
    results = [result.value for result in found.calls[0].values()]
    return not results or any(
        not isinstance(item, torch.Tensor)
        or not item.numel()
        or not tolerance.comparable(item).isnan().all()
        for item in results
    )
