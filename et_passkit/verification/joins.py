"""Outputs that join several values, as a detector joins boxes and scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine.ops import MOVEMENTS, is_tensor, op_name, value
from et_passkit.engine.program import Program
from et_passkit.engine.provenance import locate
from et_passkit.verification.evaluator import Semantics
from et_passkit.verification.interpreter import Eager

_JOINING = ("cat", "stack")
_MOST_PARTS = 32  # More are the steps of a sequence, which are all of one kind.


@dataclass(frozen=True)
class Join:
    """``nodes`` only move the values of the ``parts`` into one output."""

    nodes: tuple[Node, ...]
    parts: tuple[Node, ...]

    @classmethod
    def at(cls, output: Any) -> Join | None:
        if not (is_tensor(output) and value(output).is_floating_point()):
            return None
        nodes, parts = dict[Node, None](), dict[Node, None]()

        def descend(node: Node) -> None:
            if node in nodes or not _leads_to_a_join(node):
                parts.update({} if node in nodes else {node: None})
                return
            nodes[node] = None
            for source in _moved(node):
                descend(source)

        descend(output)
        return cls(tuple(nodes), tuple(parts)) if 1 < len(parts) <= _MOST_PARTS else None

    @property
    def last(self) -> Node:
        """The outermost ``cat``."""
        return next(node for node in self.nodes if op_name(node) in _JOINING)

    def __str__(self) -> str:
        return f"the {op_name(self.last)} at {locate(self.last) or self.last.name}"


@dataclass(frozen=True)
class Parts:
    """Of one joined output. ``owners`` has, for each batch, the part that each element is from."""

    join: str
    count: int
    owners: Sequence[torch.Tensor]


class Joins(dict[int, Join]):
    """By the position of the output."""

    def __init__(self, program: Program) -> None:
        found = enumerate(map(Join.at, program.user_outputs()))
        super().__init__((position, join) for position, join in found if join)
        self._program = program

    def parts(self, batches: Sequence[Sequence[Any]]) -> Mapping[int, Parts]:
        """Found by running the model with each part's number in its place, once for each size."""
        sizes = [repr([getattr(x, "shape", x) for x in batch]) for batch in batches] if self else []
        examples, found = dict(zip(sizes, batches, strict=False)), {}
        for position, join in self.items():
            numbering = {
                part: partial(torch.full_like, fill_value=number)
                for number, part in enumerate(join.parts)
            }
            taps = {
                node: {part: numbering[part] for part in node.all_input_nodes if part in numbering}
                for node in join.nodes
            }
            run = Eager(self._program, Semantics(taps=taps, skips_observers=True))
            owners = {
                size: run(batch)[position].to(torch.uint8) for size, batch in examples.items()
            }
            found[position] = Parts(str(join), len(join.parts), [owners[size] for size in sizes])
        return found


def _moved(node: Node) -> list[Node]:
    given = node.args[0] if node.args else ()
    return [
        n for n in (given if isinstance(given, list | tuple) else [given]) if isinstance(n, Node)
    ]


def _leads_to_a_join(node: Node) -> bool:
    while op_name(node) in MOVEMENTS and _moved(node):
        if op_name(node) in _JOINING:
            return True
        node = _moved(node)[0]
    return False
