"""Listen to Vela: each delegate's summary, and each operator's cycles traced to their node."""

from __future__ import annotations

import csv
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ethosu.vela import stats_writer
from torch.fx import GraphModule, Node

from et_passkit import Context, CostModel, Estimate, LoweredMethod, OperatorCost, PasskitWarning
from et_passkit_arm import patches
from et_passkit_arm.planning.board import memory_of

_SLOW_MEMORIES = ("DRAM AC", "OnFlash AC", "OffFlash AC")
_SUFFIXES = re.compile(r"(_copy|_transpose|_reducesum)+$")  # Vela adds these to a tensor's name.
_WAITING = 0.9  # An operator waits for a memory that is busy for this share of its cycles.
_MOST_FUSED = 8  # Nodes between an operator and the tensor after which Vela names it.


class VelaCycles(CostModel):
    is_cheap = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.prefers_less_memory = memory_of(context).is_scarce
        self._summaries: list[Mapping[str, str]] = []  # A row for each delegate. Memory is in KiB.
        self._costs: list[OperatorCost] = []
        self._nodes: dict[str, Node] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        with (
            patches.BACKEND_PASSES.wrapped(self._keep_nodes),
            patches.COMPILE.wrapped(self._listen),
        ):
            yield

    def estimate(self, method: LoweredMethod) -> Estimate | None:
        """Delegates take turns with one scratch buffer. Weights and the CPU's arena stay."""
        if not (summaries := self._summaries):
            return None
        cycles = sum(float(summary["cycles_total"]) for summary in summaries)
        sram = max(float(summary["sram_memory_used"]) for summary in summaries)
        sram += sum(map(_weights_in_sram, summaries))
        if summaries[0]["feature_map_storage_area"] == "SRAM":  # Else the NPU has it to itself.
            sram += _arena_kib(method)
        return Estimate(int(cycles), "cycles", round(sram, 1), self._costs)

    def _keep_nodes(self, transform: Callable[..., GraphModule], *args: Any, **kwargs: Any) -> Any:
        module = transform(*args, **kwargs)
        self._nodes.update((node.name, node) for node in module.graph.nodes)
        return module

    def _listen(self, compile_: Callable[..., Any], *args: Any) -> Any:
        """Only here, since the backend's passes try operators on Vela too."""
        with patches.VELA_CONFIG.wrapped(_with_database), patches.VELA_SUMMARY.wrapped(self._read):
            return compile_(*args)

    def _read(self, summarise: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        arch, report, _, summary_file, database = args[:5]
        summarise(*args, **kwargs)
        self._summaries.extend(csv.DictReader(Path(summary_file).read_text().splitlines()))
        if "perf" in database.tables:
            table = stats_writer.postprocess_regor_performance_database(arch, database, report)
            rows = [dict(zip(table[0], row, strict=True)) for row in table[1]]
            self._costs.extend(_costs(rows, self._nodes))


def _with_database(configure: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """As --verbose-performance does, without its table on stdout."""
    call = inspect.signature(configure).bind(*args, **kwargs)
    call.arguments["verbose_performance"] = True
    return configure(*call.args, **call.kwargs)


def _weights_in_sram(summary: Mapping[str, str]) -> float:
    """In Sram_Only, Vela books constants to an on-chip flash that it gives the SRAM's speed."""
    is_sram = summary["on_chip_flash_bandwidth"] == summary["sram_bandwidth"]
    return float(summary["on_chip_flash_memory_used"]) if is_sram else 0.0


def _arena_kib(method: LoweredMethod) -> float:
    """What ExecuTorch plans for inputs, outputs and the tensors between delegates."""
    try:
        (plan,) = method.serialise().executorch_program.execution_plan
    except Exception as error:
        message = f"The SRAM figure leaves out the CPU's arena, as to_executorch fails: {error}"
        warnings.warn(message, PasskitWarning, stacklevel=2)
        return 0.0
    return sum(plan.non_const_buffer_sizes) / 1024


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
