"""What a lowering left on the CPU, and the backend's reason for each operator."""

from __future__ import annotations

from collections import Counter

from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit.accuracy.execution import DELEGATE
from et_passkit.data.streams import Feedback
from et_passkit.engine.forks import weight_nodes
from et_passkit.engine.ops import is_tensor, op_name, operand, written_as
from et_passkit.engine.program import Program
from et_passkit.engine.provenance import locate
from et_passkit.reporting.records import Remark

# What any lowered program has around its delegates, and so is no work left on the CPU.
_GLUE = (DELEGATE, "getitem", "quantize", "dequantize", "sym_size")
_CARRYING = ("quantize", "dequantize", "copy", "clone", "alias")


def cpu_nodes(lowered: ExportedProgram) -> list[Node]:
    calls = (node for node in Program(lowered).nodes() if node.op == "call_function")
    return [node for node in calls if op_name(node) not in _GLUE and not _only_checks(node)]


def _only_checks(node: Node) -> bool:
    """Serialising drops the assertions on sizes."""
    is_assertion = op_name(node) in ("_assert_scalar", "sym_constrain_range_for_size")
    is_number = not is_tensor(node) and op_name(node) not in ("item", "_local_scalar_dense")
    return is_assertion or (is_number and bool(node.users) and all(map(_only_checks, node.users)))


def state_kernels(lowered: ExportedProgram, feedback: Feedback) -> dict[str, int]:
    """The CPU's calls that only carry state to the model's layers and back, counted by operator."""
    program = Program(lowered)
    inputs, outputs = program.user_inputs(), program.user_outputs()
    reads = [node for node in weight_nodes(program) if program.state_name(node) in program.mutated]
    names = set(map(program.state_name, reads))
    pairs = zip(program.outputs(), program.write_backs(), strict=True)
    writes = [node for node, target in pairs if target in names]
    found = set()
    for node in [*reads, *(inputs[k] for k in feedback)]:
        pending = list(node.users)
        while pending:
            if op_name(user := pending.pop()) in _CARRYING and user not in found:
                found.add(user)
                pending += user.users
    for node in [*writes, *(outputs[k] for k in feedback.values())]:
        while op_name(node) in _CARRYING:
            found.add(node)
            node = operand(node)
    # The write to a buffer becomes a kernel when the program is serialised.
    return dict(sorted(Counter([*map(op_name, found), *["copy"] * len(writes)]).items()))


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
