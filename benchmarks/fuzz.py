"""Run every target's full plan on many random graphs, with all the conformance checks."""

from __future__ import annotations

import argparse
import faulthandler
import itertools
import sys
import traceback
from collections import Counter
from dataclasses import replace

import et_passkit
from benchmarks.quick_export import quick_export
from et_passkit.testing import Case
from et_passkit.testing.case_checks import EXPORTS, check_case
from et_passkit.testing.random_graphs import for_random_graphs

TARGETS = ("xnnpack", "arm:ethos-u55-128", "arm:ethos-u85-256", "samsung", "qualcomm")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="go on from this graph")
    parser.add_argument("--phrases", type=int, default=5, help="the most patterns in a graph")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--runtime-every", type=int, default=5, help="also run every Nth as a .pte")
    options = parser.parse_args()
    faulthandler.enable()
    tally: Counter[str] = Counter()
    fired: Counter[str] = Counter()
    plans = [et_passkit.plan(target) for target in options.targets]

    numbers = itertools.count()

    def examine(case: Case) -> None:
        if (number := next(numbers)) < options.first:
            return
        case = replace(case, on_runtime=number % options.runtime_every == 0)
        try:
            findings = [found for found in check_case(case, plans) if found[0] != EXPORTS]
        except Exception:  # The graphs after it should still be tried.
            findings = [("crash", f"{traceback.format_exc()}{case}")]
        for check, finding in findings:
            tally["findings"] += 1
            print(f"Graph {number}, {check}: {finding}\n", flush=True)
        records = [record for plan in plans for record in plan.report.passes]
        tally["graphs" if records else "rejected by ExecuTorch"] += 1
        tally["unchecked"] += sum(record.verdict.status == "unchecked" for record in records)
        fired.update({record.name for record in records if record.changed})
        for plan in plans:
            plan.report.passes.clear()
        if number % 100 == 99:
            print(number + 1, dict(tally), flush=True)

    with quick_export():
        for_random_graphs(examine, options.graphs, options.seed, options.phrases)
    print(dict(tally), "Graphs on which each pass fired:", sep="\n")
    print(*(f"{count:6} {name}" for name, count in fired.most_common()), sep="\n")
    return bool(tally["findings"])


if __name__ == "__main__":
    sys.exit(main())
