"""Keep a speed pass's rewrites only where the vendor's compiler says that they pay."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch.export import ExportedProgram

from et_passkit.contracts.errors import describe
from et_passkit.engine.forks import weight_nodes
from et_passkit.engine.ops import written_as
from et_passkit.engine.program import Program
from et_passkit.engine.provenance import locate
from et_passkit.reporting.records import Remark
from et_passkit.running.applying import Applied

Attempt = Callable[[Mapping[str, str]], Applied]
"""Runs the pass, but not at these anchors, for these reasons."""

# Work is counted in weights and not timed, so that a model always gives the same program.
_WORK_OF_A_NODE = 2_000
_MOST_WORK = 5_000_000  # For one pass to try its sites one by one.


class Weigher:
    def __init__(self, cost: Callable[[ExportedProgram], float]) -> None:
        self._estimate = cost
        self._costs: dict[Program, float] = {}

    def best(self, before: Program, attempt: Attempt) -> tuple[Applied, str]:
        """The cheapest result that was found, and the figures if it is not ``before``."""
        applied = attempt({})
        if applied.program is before:
            return applied, ""
        try:
            old, sites = self._cost(before), applied.anchors
            if len(sites) > 1 and len(sites) * _work(before) <= _MOST_WORK:
                applied = self._without_losers(applied, attempt)
            new = self._cost(applied.program)
        except _NoEstimateError as error:  # The pass is for speed, so the model can do without it.
            return _declined(before, applied, f"the vendor's compiler fails ({error})"), ""
        if new < old or applied.program is before:
            return applied, f"the vendor's estimate falls from {old:,.0f} to {new:,.0f}"
        return _declined(before, applied, _no_gain(old, new)), ""

    def _without_losers(self, best: Applied, attempt: Attempt) -> Applied:
        refused: dict[str, str] = {}
        for site in best.anchors:
            trial = attempt({**refused, site: ""})
            without, with_it = self._cost(trial.program), self._cost(best.program)
            if without <= with_it:
                best, refused[site] = trial, _no_gain(without, with_it)
        return replace(best, remarks=attempt(refused).remarks) if refused else best

    def _cost(self, program: Program) -> float:
        if program not in self._costs:
            try:
                self._costs[program] = self._estimate(program.source)
            except Exception as error:
                raise _NoEstimateError(describe(error)) from error
        return self._costs[program]


class _NoEstimateError(Exception):
    pass


def _no_gain(old: float, new: float) -> str:
    return f"the vendor's estimate would go from {old:,.0f} to {new:,.0f}"


def _work(program: Program) -> int:
    weights = sum(program.stored(node).numel() for node in weight_nodes(program))
    return weights + _WORK_OF_A_NODE * len(list(program.nodes()))


def _declined(before: Program, applied: Applied, reason: str) -> Applied:
    """A pass without anchors gets its remark at the output."""
    nodes = [node for node in before.nodes() if node.name in applied.anchors]
    remarks = (
        Remark(node.name, written_as(node), f"left as it was: {reason}", locate(node))
        for node in nodes or [before.graph.output_node()]
    )
    return Applied(before, remarks=(*applied.remarks, *remarks))
