"""Trace the runtime's times to nodes. XNNPACK gives only its operators' kinds, in their order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from executorch.exir import ExecutorchProgramManager
from torch.fx import Node

from et_passkit import OperatorCost
from et_passkit.accuracy.execution import DELEGATE, delegate_of
from et_passkit.engine import Program, op_name

_LAYER = "convolution linear addmm mm batch_norm"  # A 1x1 convolution runs as a linear layer.
_NODES = {
    **dict.fromkeys(("convolution", "deconvolution", "fully connected"), _LAYER),
    **dict.fromkeys(("mean", "mean squared"), "mean"),
    **dict.fromkeys(("multiply", "square"), "mul pow"),
    "batch matrix multiply": "bmm",
    "subtract": "sub",
    "divide": "div",
    "negate": "neg",
    "square root": "sqrt",
    "reciprocal square root": "rsqrt",
    "clamp": "relu hardtanh clamp",
    "leaky relu": "leaky_relu",
    "approximate gelu": "gelu",
    "sigmoid": "sigmoid silu",
    "max pooling": "max_pool2d max_pool2d_with_indices",
    "average pooling": "avg_pool2d",
    "resize bilinear": "upsample_bilinear2d",
    "transpose": "permute",
    "copy": "cat clone",
    "constant pad": "pad",
}
# The backend adds, merges and drops the light operators, so the heavy ones decide what is what.
_WEIGHTS = {_LAYER: 100, "bmm": 100, "permute": 1}
_USUAL_WEIGHT = 5


class Event(NamedTuple):
    """``kernel`` is the name of an operator inside a delegate, or empty."""

    instruction: int
    name: str
    kernel: str
    ticks: int


def operator_costs(
    built: ExecutorchProgramManager, name: str, events: Sequence[Event], total: float
) -> list[OperatorCost]:
    """Tracing slows a call, so the times are scaled to ``total``."""
    program, handles = Program(built.exported_program(name)), built.debug_handle_map[name]
    calls = (node for node in program.nodes() if node.op == "call_function")
    nodes = {n.meta.get("debug_handle"): n for n in calls if op_name(n) not in ("getitem", "alloc")}
    unit = total / max(sum(event.ticks for event in events if event.name.endswith("_CALL")), 1)
    costs = []
    for instruction, grouped in itertools.groupby(events, lambda event: event.instruction):
        own, handle = list(grouped), handles.get(instruction)
        if (node := nodes.get(handle[0] if isinstance(handle, list) else handle)) is None:
            continue
        if op_name(node) == DELEGATE:
            inside = Program(delegate_of(node).original_module)
            costs += _in_delegate(inside, [event for event in own if event.kernel], unit)
        else:
            ticks = sum(event.ticks for event in own if event.name == "OPERATOR_CALL")
            costs.append(OperatorCost(node, ticks * unit))
    return costs


def _in_delegate(program: Program, events: list[Event], unit: float) -> Iterator[OperatorCost]:
    """What matches no node, such as the backend's own transposes, goes with the next that does."""
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    kinds = [event.kernel.partition(" (")[0].partition(" #")[0].lower() for event in events]
    found = _aligned([_NODES.get(kind, kind) for kind in kinds], nodes)
    node = found[max(found)] if found else nodes[-1]
    for position in reversed(range(len(events))):
        node = found.get(position, node)
        yield OperatorCost(node, events[position].ticks * unit, is_guessed=position not in found)


def _aligned(kinds: list[str], nodes: list[Node]) -> dict[int, Node]:
    """The heaviest common subsequence. Each kind lists the `op_name`s that it may come from."""
    names = np.array(list(map(op_name, nodes)))
    gains = {k: np.isin(names, k.split()) * _WEIGHTS.get(k, _USUAL_WEIGHT) for k in set(kinds)}
    best = np.zeros((len(kinds) + 1, len(nodes) + 1), np.int32)
    for row, kind in enumerate(kinds):
        taken = np.maximum(best[row, 1:], best[row, :-1] + gains[kind])
        best[row + 1, 1:] = np.maximum.accumulate(taken)
    found, row, column = {}, len(kinds), len(nodes)
    while best[row, column]:
        if best[row, column] == best[row, column - 1]:
            column -= 1
        elif best[row, column] == best[row - 1, column]:
            row -= 1
        else:
            row, column = row - 1, column - 1
            found[row] = nodes[column]
    return found
