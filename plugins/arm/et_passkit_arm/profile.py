"""Listen to Vela: each delegate's summary, and each operator's cycles traced to their node."""

from __future__ import annotations

import csv
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ethosu.vela import stats_writer, vela
from executorch.backends.arm._passes import ArmPassManager
from executorch.backends.arm.ethosu import EthosUBackend
from torch.fx import GraphModule, Node

from et_passkit import OperatorCost, Toolchain
from et_passkit_arm.vela import Summary

_SLOW_MEMORIES = ("DRAM AC", "OnFlash AC", "OffFlash AC")
_SUFFIXES = re.compile(r"(_copy|_transpose|_reducesum)+$")  # Vela adds these to a tensor's name.
_WAITING = 0.9  # An operator waits for a memory that is busy for this share of its cycles.
_MOST_FUSED = 8  # Nodes between an operator and the tensor after which Vela names it.


@contextmanager
def profiling(toolchain: Toolchain) -> Iterator[tuple[list[Summary], list[OperatorCost]]]:
    """The lists grow as delegates are compiled."""
    summaries: list[Summary] = []
    costs: list[OperatorCost] = []
    nodes: dict[str, Node] = {}

    def keep_nodes(transform: Callable[..., GraphModule], *args: Any, **kwargs: Any) -> GraphModule:
        module = transform(*args, **kwargs)
        nodes.update((node.name, node) for node in module.graph.nodes)
        return module

    def keep_database(configure: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        """As --verbose-performance does, without its table on stdout."""
        call = inspect.signature(configure).bind(*args, **kwargs)
        call.arguments["verbose_performance"] = True
        return configure(*call.args, **call.kwargs)

    def read(summarise: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        arch, report, _, summary_file, database = args[:5]
        summarise(*args, **kwargs)
        summaries.extend(csv.DictReader(Path(summary_file).read_text().splitlines()))
        if "perf" in database.tables:
            header, rows = stats_writer.postprocess_regor_performance_database(
                arch, database, report
            )
            costs.extend(_costs([dict(zip(header, row, strict=True)) for row in rows], nodes))

    def listen(compile_: Callable[..., Any], *args: Any) -> Any:
        """Only here, since the backend's passes try operators on Vela too."""
        with (
            toolchain.intercept(vela, "get_compiler_config", keep_database),
            toolchain.intercept(stats_writer, "print_regor_performance_metrics", read),
        ):
            return compile_(*args)

    with (
        toolchain.intercept(ArmPassManager, "transform_to_backend_pipeline", keep_nodes),
        toolchain.intercept(EthosUBackend, "_compile_tosa_flatbuffer", listen),
    ):
        yield summaries, costs


def _costs(rows: list[dict[str, str]], nodes: Mapping[str, Node]) -> Iterator[OperatorCost]:
    """An operator that Vela has made up prepares for the next one, and goes with that."""
    named = [nodes.get(row["Name"].partition("/")[0]) for row in rows]
    for place, row in enumerate(rows):
        stem = nodes.get(_SUFFIXES.sub("", row["Name"]))
        node = next(filter(None, (named[place], stem, *named[place:], *reversed(named))), None)
        if node and float(row["Op Cycles"]):
            yield replace(_cost(row, node), is_guessed=named[place] is None)


def _cost(row: Mapping[str, str], named: Node) -> OperatorCost:
    cycles = float(row["Op Cycles"])
    kind = row["Original Operator"].casefold()
    waits = "conv" in kind and max(float(row[m]) for m in _SLOW_MEMORIES) > _WAITING * cycles
    floor = max(float(row["NPU"]), float(row["SRAM AC"]))
    if floor > _WAITING * cycles:  # The NPU's own figure includes the wait for buffered weights.
        floor = cycles * float(row["Util% (MAC)"]) / 100
    is_waiting = max(float(row[m]) for m in (*_SLOW_MEMORIES, "SRAM AC")) > _WAITING * cycles
    bound = "memory" if is_waiting else "compute"
    return OperatorCost(_origin(named, kind), cycles, floor if waits else None, bound)


def _origin(named: Node, kind: str) -> Node:
    """Vela fuses what follows an operator into it, and keeps the name of the last result."""
    node = named
    for _ in range(_MOST_FUSED):
        if kind in getattr(node.target, "__name__", "").casefold().replace("_", ""):
            return node
        if not node.all_input_nodes:
            break
        node = node.all_input_nodes[0]
    return named
