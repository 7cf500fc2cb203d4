"""Keep a speed pass's rewrites only where the vendor's compiler says that they pay."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from torch.export import ExportedProgram

from et_passkit.contracts.errors import describe
from et_passkit.engine.forks import weight_nodes
from et_passkit.engine.ops import is_tensor, written_as
from et_passkit.engine.program import Program
from et_passkit.engine.provenance import locate
from et_passkit.reporting.records import Cost, Remark
from et_passkit.running.applying import Applied
from et_passkit.search.loop import Search

Attempt = Callable[[Mapping[str, str]], Applied]
"""Runs the pass, but not at these anchors, for these reasons."""

# Work is counted in weights and not timed, so that a model always gives the same program.
_WORK_OF_A_NODE = 2_000
_MOST_WORK = 5_000_000  # For one pass to try its sites one by one.


class Weigher:
    """Remembers the estimate of what it kept, which is where the next pass starts."""

    def __init__(self, cost: Callable[[ExportedProgram], float]) -> None:
        self._estimate = cost
        self._kept: dict[Program, float] = {}

    def best(self, before: Program, attempt: Attempt) -> tuple[Applied, str]:
        """The cheapest result that was found, and the figures if it is not ``before``."""
        if (whole := attempt({})).program is before:
            return whole, ""
        search: Search[Mapping[str, str], tuple[Applied, float]] = Search(
            lambda refused: self._priced(attempt(refused) if refused else whole),
            lambda tried: Cost(-len(tried.candidate), 0, tried.result[1]),  # Less change wins ties.
        )
        reasons: dict[str, str] = {}

        def without_each_site() -> Iterator[list[Mapping[str, str]]]:
            yield [{}]
            sites = whole.anchors
            for site in sites if 1 < len(sites) <= _MOST_WORK / _work(before) else ():
                with_it = search.best.result[1]
                yield [{**reasons, site: ""}]
                if search.best is search.trials[-1]:
                    reasons[site] = _no_gain(search.best.result[1], with_it)

        try:
            old = self._priced(Applied(before))[1]
            applied, new = search.run(without_each_site()).result
        except Exception as error:  # The pass is for speed, so the model can do without it.
            return _declined(before, whole, f"the vendor's compiler fails ({describe(error)})"), ""
        applied = replace(applied, remarks=attempt(reasons).remarks) if reasons else applied
        if new >= old and applied.program is not before:
            applied, new = _declined(before, applied, _no_gain(old, new)), old
        self._kept = {applied.program: new}
        return applied, f"the vendor's estimate falls from {old:,.0f} to {new:,.0f}"

    def _priced(self, applied: Applied) -> tuple[Applied, float]:
        return applied, self._kept.get(applied.program) or self._estimate(applied.program.source)


def _no_gain(old: float, new: float) -> str:
    return f"the vendor's estimate would go from {old:,.0f} to {new:,.0f}"


def _work(program: Program) -> int:
    weights = sum(program.stored(node).numel() for node in filter(is_tensor, weight_nodes(program)))
    return weights + _WORK_OF_A_NODE * len(list(program.nodes()))


def _declined(before: Program, applied: Applied, reason: str) -> Applied:
    """A pass without anchors gets its remark at the output."""
    nodes = [node for node in before.nodes() if node.name in applied.anchors]
    remarks = (
        Remark(node.name, written_as(node), f"left as it was: {reason}", locate(node))
        for node in nodes or [before.graph.output_node()]
    )
    return Applied(before, remarks=(*applied.remarks, *remarks))
