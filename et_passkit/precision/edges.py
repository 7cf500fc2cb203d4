"""Which layers decide the width of a value on its way from one to another."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass

from torch.fx import Node

from et_passkit.engine.ops import op_name, passes_on, readers, users


@dataclass(frozen=True)
class Edge:
    """What one dequantize carries. Operators that only move a value keep its width.

    Attributes:
        source: The node that computed the value.
        targets: The nodes that compute with it right after the dequantize.
        all_readers: Those of the source, if it gives a wide result when they are all wide.
    """

    source: Node
    targets: frozenset[Node]
    all_readers: frozenset[Node] | None

    @classmethod
    def at(cls, dequantize: Node, widens: bool) -> Edge:
        source = dequantize
        while passes_on(source) and source.all_input_nodes:
            source = source.all_input_nodes[0]
        found = readers(source) if widens and op_name(source) in ("linear", "convolution") else []
        can_widen = found and all(reader.op != "output" for reader in found)
        targets = frozenset(user for user in users(dequantize) if not passes_on(user))
        return cls(source, targets, frozenset(found) if can_widen else None)

    def is_narrow(self, narrow: Set[Node]) -> bool:
        is_widened = self.all_readers is not None and narrow.isdisjoint(self.all_readers)
        return not narrow.isdisjoint(self.targets) or (self.source in narrow and not is_widened)
