"""Read and set the ranges of an observed graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torchao.quantization import pt2e

from et_passkit.engine import Program, operand

Range = tuple[float, float]

_BY_RANGE = (pt2e.MinMaxObserver, pt2e.HistogramObserver)
_SETTINGS = ("dtype", "qscheme", "quant_min", "quant_max")


def observer_at(node: Node) -> Any:
    """None where a node calls no module."""
    owner: Any = node.graph.owning_module
    return owner.get_submodule(node.target) if node.op == "call_module" else None


def ranged_observers(program: Program) -> dict[Any, list[Node]]:
    """Those that take one range from the data, each with the nodes that share it.

    One that a vendor's own kind of observer reads, and may write to, is left out.
    """
    found: dict[Any, list[Node]] = {}
    for node in program.graph.find_nodes(op="call_module"):
        found.setdefault(observer_at(node), []).append(node)
    foreign = (n for o, nodes in found.items() if not _is_torchaos(o) for n in nodes)
    tied = {observer_at(source) for node in foreign for source in operand(node).all_input_nodes}
    return {
        observer: nodes
        for observer, nodes in found.items()
        if type(observer) in _BY_RANGE and observer not in tied and not observer.is_dynamic
        if not all(program.is_constant(operand(node)) for node in nodes)
    }


def levels_of(observer: Any) -> int:
    return int(observer.quant_max - observer.quant_min) + 1


def is_symmetric(observer: Any) -> bool:
    return observer.qscheme == torch.per_tensor_symmetric


def set_ranges(program: Program, ranges: Mapping[Any, Range]) -> None:
    """Each observer gives way to one that has this range, whatever its own method would find."""
    twins = {}
    for observer, ends in ranges.items():
        settings = {key: getattr(observer, key) for key in _SETTINGS}
        twins[observer] = pt2e.MinMaxObserver(**settings, eps=float(observer.eps))
        twins[observer](torch.tensor(ends))
    replace_observers(program, twins)


def replace_observers(program: Program, twins: Mapping[Any, Any]) -> None:
    for node in program.graph.find_nodes(op="call_module"):
        if (observer := observer_at(node)) in twins:
            program.module.set_submodule(str(node.target), twins[observer])
        elif isinstance(observer, pt2e.DerivedObserverOrFakeQuantize):  # A bias, from two others.
            observer.obs_or_fqs = [twins.get(source, source) for source in observer.obs_or_fqs]


def _is_torchaos(observer: Any) -> bool:
    return type(observer).__module__.startswith("torchao.")
