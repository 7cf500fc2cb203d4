"""Trace the runtime's times to nodes. XNNPACK gives only its operators' kinds, in their order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch.fx import Node

from et_passkit import OperatorCost
from et_passkit.accuracy.execution import DELEGATE, delegate_of
from et_passkit.engine import Program, op_name
from et_passkit.engine.ops import spelling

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
_WEIGHTS = {DELEGATE: 10_000, _LAYER: 100, "bmm": 100, "permute": 1}
_USUAL_WEIGHT, _KERNEL = 5, "native_call_"


class Event(NamedTuple):
    """``kernel`` is the name of an operator inside a delegate, or empty."""

    instruction: int
    name: str
    kernel: str
    ticks: int


def operator_costs(program: Program, events: Sequence[Event], total: float) -> list[OperatorCost]:
    """Tracing slows a call, so the times are scaled to ``total``."""
    calls = [list(own) for _, own in itertools.groupby(events, lambda event: event.instruction)]
    calls = [call for call in calls if _ticks(call)]
    unit, costs = total / max(sum(map(_ticks, calls)), 1), list[OperatorCost]()
    for position, node in sorted(_aligned(list(map(_kind, calls)), program, spelling).items()):
        if op_name(node) == DELEGATE:
            inside = [event for event in calls[position] if event.kernel]
            costs += _in_delegate(Program(delegate_of(node).original_module), inside, unit)
        else:
            costs.append(OperatorCost(node, _ticks(calls[position]) * unit))
    return costs


def _ticks(call: list[Event]) -> int:
    return sum(event.ticks for event in call if event.name in ("OPERATOR_CALL", "DELEGATE_CALL"))


def _kind(call: list[Event]) -> str:
    kernels = (e.name.removeprefix(_KERNEL) for e in call if e.name.startswith(_KERNEL))
    is_delegate = any(event.name == "DELEGATE_CALL" for event in call)
    return DELEGATE if is_delegate else next(kernels, "").partition(".")[0]


def _in_delegate(program: Program, events: list[Event], unit: float) -> Iterator[OperatorCost]:
    """What matches no node, such as the backend's own transposes, goes with the next that does."""
    kinds = [event.kernel.partition(" (")[0].partition(" #")[0].lower() for event in events]
    found = _aligned([_NODES.get(kind, kind) for kind in kinds], program, op_name)
    node = found[max(found)] if found else program.outputs()[0]
    for position in reversed(range(len(events))):
        node = found.get(position, node)
        yield OperatorCost(node, events[position].ticks * unit, is_guessed=position not in found)


def _aligned(kinds: list[str], program: Program, name: Callable[[Node], str]) -> dict[int, Node]:
    """The heaviest common subsequence. Each kind lists the names of the nodes that it may be."""
    nodes = [node for node in program.nodes() if node.op == "call_function"]
    names = np.array(list(map(name, nodes)), str)
    gains = {k: np.isin(names, k.split()) * _WEIGHTS.get(k, _USUAL_WEIGHT) for k in set(kinds)}
    best = np.zeros((len(kinds) + 1, len(nodes) + 1), np.int64)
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
