"""ExecuTorch's backend operator suite, or our own sets of models, stock beside ours.

make bench NAME=suite ARGS="--every 8 --targets u55 --match pool"

It goes on where it stopped. Delete the results file after changing a pass.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import importlib
import inspect
import pkgutil
import re
import types
import unittest
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import torch
from executorch.backends.test.suite import operators

from benchmarks.blocks import blocks
from benchmarks.layers import layers
from benchmarks.survey import TARGETS, VERDICTS, Flow, Outcome, Subject, Survey


class _Collector:
    """Takes the place of the suite's runner, and keeps what a test asks it to lower."""

    _flow = types.SimpleNamespace(quantize=False)

    def __init__(self) -> None:
        self.subjects: list[Subject] = []

    def lower_and_run_model(self, model: torch.nn.Module, inputs: Any, **_: Any) -> None:
        self.subjects.append((model.eval(), tuple(inputs)))


def models() -> dict[str, Subject]:
    """From the installed package, in a fixed order. Tests that take a dtype get float32."""
    found = {}
    for module in pkgutil.iter_modules(operators.__path__, f"{operators.__name__}."):
        for name, test in inspect.getmembers(
            importlib.import_module(module.name), inspect.isfunction
        ):
            if not name.startswith("test_"):
                continue
            torch.manual_seed(0)
            collector = _Collector()
            with contextlib.suppress(unittest.SkipTest):
                test(*(collector, torch.float32)[: len(inspect.signature(test).parameters)])
            for number, subject in enumerate(collector.subjects):
                found[f"{name.removeprefix('test_')}[{number}]"] = subject
    return found


SETS = {"operators": models, "layers": layers, "blocks": blocks}


def table(outcomes: Sequence[Outcome]) -> str:
    groups = collections.defaultdict(list)
    for outcome in outcomes:
        groups[outcome.target, outcome.flow].append(outcome)
    header = ["Target", "Flow", *VERDICTS, "miscompiled"]
    rows = [header, ["---"] * len(header)]
    for key, group in groups.items():
        counts = collections.Counter(outcome.verdict for outcome in group)
        miscompiled = sum(outcome.is_miscompiled for outcome in group)
        rows.append([*key, *(str(counts[verdict]) for verdict in VERDICTS), str(miscompiled)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=SETS, default="operators")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--flows", nargs="+", choices=get_args(Flow), default=get_args(Flow))
    parser.add_argument("--match", type=re.compile, default="", help="a pattern for the names")
    parser.add_argument("--every", type=int, default=1, help="take each n-th model")
    parser.add_argument("--first", type=int, default=0, help="and start at this one")
    parser.add_argument("--seconds", type=float, default=300, help="the limit for one model")
    parser.add_argument("--results", type=Path, default=Path("build/suite.jsonl"))
    parser.add_argument("--reuse-stock", action="store_true", help="where no pass fires early")
    arguments = parser.parse_args()

    matching = [item for item in SETS[arguments.set]().items() if arguments.match.search(item[0])]
    chosen = dict(matching[arguments.first :: arguments.every])
    survey = Survey(chosen, arguments.results, arguments.seconds, arguments.reuse_stock)
    outcomes = []
    for outcome in survey.run(arguments.targets, arguments.flows):
        print(outcome.model, outcome.target, outcome.flow, outcome, flush=True)
        outcomes.append(outcome)
    print(table(outcomes))
    for outcome in outcomes:
        stock = survey.known.get((outcome.model, outcome.target, "stock"))
        if stock and VERDICTS.index(outcome.verdict) > VERDICTS.index(stock.verdict):
            print(f"Worse than stock: {outcome.model} on {outcome.target}: {stock} → {outcome}")


if __name__ == "__main__":
    main()
