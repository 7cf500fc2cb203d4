"""The conformance checks that need a model."""

from __future__ import annotations

import itertools
from dataclasses import replace

import torch
from executorch.exir import EdgeProgramManager, to_edge
from executorch.exir.pass_base import ExportPass
from torch.export import ExportedProgram

from et_passkit.api.plan import Plan, schedule_of
from et_passkit.contracts.errors import describe
from et_passkit.contracts.spec import EDGE_STAGES
from et_passkit.contracts.step import Step
from et_passkit.engine.comparison import same_program
from et_passkit.engine.forks import fork
from et_passkit.engine.program import Program
from et_passkit.planning.schedule import Schedule
from et_passkit.running.applying import apply, context_of
from et_passkit.running.runner import Runner
from et_passkit.running.stages import pre_quant_steps
from et_passkit.testing.cases import Case
from et_passkit.testing.running import assert_same_meaning
from et_passkit.toolchain.ranges import ranges_kept

EXPORTS = "cases export"
Finding = tuple[str, str]
"""The check that failed, and how."""


def check_case(case: Case, plans: list[Plan]) -> list[Finding]:
    """What is wrong on one model. What ExecuTorch gets wrong with no pass is left out."""
    try:
        exported = torch.export.export(*case.build(), dynamic_shapes=case.dynamic_shapes)
        with ranges_kept(exported):
            stock = to_edge(exported).exported_program()
    except Exception as error:
        return [(EXPORTS, f"no pass was tried, since it fails with {describe(error)}\non {case}")]
    found: list[Finding] = []
    aten, edge, delegate = Program(exported), Program(stock), Program(stock, "delegate")
    compared, ran = [aten, edge], []
    for plan, given in itertools.product(plans, (aten, edge, delegate)):
        schedule = schedule_of(plan)
        edge_steps = schedule.select(EDGE_STAGES, given.scope)
        steps = pre_quant_steps(schedule, aten) if given is aten else edge_steps
        if (given, steps) in ran:  # The plans for two chips share most stages.
            continue
        ran.append((given, steps))
        result = _run_stage(schedule, steps, given, found)
        # The eager model knows nothing of what a backend's annotations and operators mean.
        is_portable = given is not delegate and not any(step.spec.kernel for step in steps)
        if is_portable and not any(same_program(result, other) for other in compared):
            compared.append(result)
            fault = _fault(case, result.source, plan, _stated_error(plan))
            if fault and given is aten and _is_mended_in_edge(case, result, plan):
                continue
            if fault and not _fault(case, given.source, plan, 0):
                found.append(("meaning kept", fault))
    return [(check, f"{finding}\non {case}") for check, finding in dict.fromkeys(found)]


def _run_stage(
    schedule: Schedule, steps: list[Step], program: Program, found: list[Finding]
) -> Program:
    runner, original, others = (
        Runner(schedule, program, None),
        fork(program),
        schedule.catalog.steps,
    )
    for step in steps:
        try:
            result = runner.run([step])
            claim = runner.modified
            if result is not program and apply(step, result, others).program is not result:
                found.append(("idempotence", f"{step.name} changes its own result again"))
        except Exception as error:
            found.append(("meaning kept", describe(error)))
            break
        if not same_program(program, original):
            found.append(("input untouched", f"{step.name} edits the program that it is given"))
            break
        if claim not in (None, result is not program) and _makes_its_own_claim(step, program):
            found.append(("truthful modified", f"{step.name} says modified={claim}"))
        if result is not program:
            program, original = result, fork(result)
    return program


def _stated_error(plan: Plan) -> float:
    """The sum for the approximations that fired in the plan's latest run of each pass."""
    latest = {(record.name, record.stage, record.scope): record for record in plan.report.passes}
    return sum(record.approximates or 0 for record in latest.values())


def _fault(case: Case, program: ExportedProgram, plan: Plan, stated_error: float) -> str | None:
    """How a program differs from the eager model, as a module or on the runtime."""
    model, inputs = case.build()
    try:
        assert_same_meaning(model, program, inputs, approximates=stated_error)
        if case.on_runtime:
            convert = EdgeProgramManager if Program(program).is_edge else to_edge
            with ranges_kept(program):
                edge = convert(program, compile_config=plan.compile_config())
            assert_same_meaning(model, edge, inputs, approximates=stated_error)
    except Exception as error:
        return str(error) if isinstance(error, AssertionError) else describe(error)
    return None


def _is_mended_in_edge(case: Case, program: Program, plan: Plan) -> bool:
    """Whether only the runtime objects to a pre-quant result, and the edge passes mend that."""
    if _fault(replace(case, on_runtime=False), program.source, plan, _stated_error(plan)):
        return False
    schedule = schedule_of(plan)
    steps = [step for step in schedule.select(EDGE_STAGES, "program") if not step.spec.kernel]
    try:
        with ranges_kept(program.source):
            edge = to_edge(program.source, compile_config=plan.compile_config())
        shipped = Runner(schedule, Program(edge.exported_program()), None).run(steps)
    except Exception:
        return False
    return not _fault(case, shipped.source, plan, _stated_error(plan))


def _makes_its_own_claim(step: Step, program: Program) -> bool:
    """A plain ExportPass leaves ``modified`` to its base class, which always says True."""
    with context_of(step):
        graph_pass = step.build(fork(program).exported)
    return not (isinstance(graph_pass, ExportPass) and type(graph_pass).call is ExportPass.call)
