"""What a lowering left on the CPU, and the backend's reason for each operator."""

from __future__ import annotations

from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit.accuracy.execution import DELEGATE
from et_passkit.engine.ops import op_name, written_as
from et_passkit.engine.program import Program
from et_passkit.engine.provenance import locate
from et_passkit.reporting.records import Remark

# What any lowered program has around its delegates, and so is no work left on the CPU.
_GLUE = (DELEGATE, "getitem", "quantize", "dequantize", "sym_size")


def cpu_nodes(lowered: ExportedProgram) -> list[Node]:
    calls = (node for node in Program(lowered).nodes() if node.op == "call_function")
    return [node for node in calls if op_name(node) not in _GLUE]


class Refusals:
    """Call it with each node that a partitioner refuses. A node's first reason is its cause."""

    def __init__(self) -> None:
        self._reasons: dict[Node, str] = {}

    def __call__(self, node: Node, reason: str) -> None:
        self._reasons.setdefault(node, reason)

    def explain(self, lowered: ExportedProgram) -> list[Remark]:
        # A partitioner works on a copy, whose nodes have the same names.
        reasons = {(node.name, op_name(node)): text for node, text in self._reasons.items()}
        remarks = []
        for node in cpu_nodes(lowered):
            reason = reasons.get((node.name, op_name(node)), "the backend gave no reason")
            text = f"stays on the CPU: {reason.strip().rstrip('.')}"
            remarks.append(Remark(node.name, written_as(node), text, locate(node)))
        return remarks
