"""Tell the user what a graph missed by arriving already quantized."""

from __future__ import annotations

from collections.abc import Sequence

from et_passkit.contracts.errors import warn
from et_passkit.contracts.step import Step
from et_passkit.engine import forks, values
from et_passkit.engine.ops import op_name, operand
from et_passkit.engine.program import Program
from et_passkit.engine.rewrite import Draft
from et_passkit.planning.schedule import Schedule
from et_passkit.running.applying import apply


def warn_about_missed_passes(schedule: Schedule, program: Program, steps: Sequence[Step]) -> None:
    """Warn, once for each plan, if any of the steps would have changed the float graph."""
    unreported = [step for step in steps if step.name not in schedule.missed]
    floats = _without_quantization(program) if unreported else program
    missed = [step.name for step in unreported if _would_apply(step, floats)]
    if missed:
        schedule.missed.update(missed)
        warn(
            f"The graph is already quantized, too late for {', '.join(missed)}. Give the float "
            "model and its quantizer to et_passkit.lower, or call "
            f"et_passkit.plan({schedule.catalog.name!r}).pre_quant(...) before prepare_pt2e."
        )


def _would_apply(step: Step, program: Program) -> bool:
    try:
        return apply(step, program).program is not program
    except Exception:  # This is a dry run on a graph that the pass was never promised.
        return False


def _without_quantization(program: Program) -> Program:
    draft = Draft(program)
    draft.open()
    values.fill_missing(floats := draft.program)
    for node in floats.find({"dequantize"}):
        codes, edit = operand(node), draft.editor(node)
        if op_name(codes) == "quantize":
            edit.replace(node, operand(codes))
        elif (weight := floats.constant(node)) is not None and node.graph is floats.graph:
            edit.replace(node, edit.constant(weight))
    forks.finish(floats, program)
    return floats
