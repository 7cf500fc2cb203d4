"""The checks that need no inputs."""

from __future__ import annotations

from et_passkit.contracts.errors import one_line
from et_passkit.engine.program import Program
from et_passkit.engine.values import symbols_protected


def structural_fault(before: Program, after: Program) -> str | None:
    """What a pass broke in a program's form, if anything. Older faults are not the pass's."""
    if (fault := _fault(after)) and not _fault(before):
        return fault
    if len(after.user_inputs()) != len(before.user_inputs()):
        return f"it has {len(after.user_inputs())} inputs instead of {len(before.user_inputs())}"
    old, new = (program.write_backs().count(None) for program in (before, after))
    return None if old == new else f"it has {new} outputs instead of {old}"


def _fault(program: Program) -> str | None:
    try:
        for module in program.modules():
            module.graph.lint()
        if program.exported:
            with symbols_protected(program):  # The edge verifier would fix a split's batch.
                program.exported.validate()
    except Exception as error:
        advice = " List it in PassSpec(emits=...)" if "not in Core ATen" in str(error) else ""
        return one_line(error) + advice
    for node in program.nodes():
        if node.op == "call_function" and node.users and "val" not in node.meta:
            return f'{node.name} has no meta["val"]'
    return None
