"""The pass that a plugin returns from ``annotate_layout``."""

from __future__ import annotations

from dataclasses import dataclass

from et_passkit.engine import Draft, GraphPass, is_tensor
from et_passkit.layout.assignment import assign
from et_passkit.layout.rules import LayoutRules
from et_passkit.layout.transposes import Transposer


@dataclass(frozen=True)
class AssignLayout(GraphPass):
    """Annotate each tensor with its storage order. In a delegate, also insert the transposes.

    With ``free_boundary`` the backend converts its own inputs and outputs, so their orders are
    chosen too; `LayoutRules.boundary` then tells it which.
    """

    rules: LayoutRules
    free_boundary: bool = False

    def run(self, draft: Draft) -> None:
        key, output = self.rules.key, draft.program.graph.output_node()
        tensors = filter(is_tensor, draft.program.nodes())
        if self.rules.is_stored(output) and all(key in node.meta for node in tensors):
            return
        draft.open()
        for module in draft.program.modules():
            graph = module.graph
            assignment = assign(draft.program, graph, self.rules, self.free_boundary)
            for node, order in assignment.orders.items():
                node.meta[key] = order
            if draft.program.scope == "delegate":
                Transposer(draft, self.rules, assignment).run(graph)
                graph.output_node().meta["stored_by"] = key
