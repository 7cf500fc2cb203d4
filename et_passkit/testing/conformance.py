"""What every plugin must be like, as checks that a vendor can run on its own."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator

import hypothesis
import torch
from executorch.exir import EdgeProgramManager, to_edge
from executorch.exir.pass_base import ExportPass
from torch.export import ExportedProgram

from et_passkit.discovery import discover
from et_passkit.engine.comparison import same_program
from et_passkit.engine.foreign import run_foreign
from et_passkit.engine.program import Program
from et_passkit.engine.rewrite import GraphPass
from et_passkit.entrances import pre_quant_steps
from et_passkit.errors import PasskitError, describe, one_line
from et_passkit.planning import EDGE_STAGES, Plan, plan
from et_passkit.runner import Runner, apply
from et_passkit.spec import Context, canonical
from et_passkit.step import Step
from et_passkit.testing.cases import Case
from et_passkit.testing.corpus import CORPUS
from et_passkit.testing.random_graphs import graphs
from et_passkit.testing.running import assert_same_meaning

CHECKS = (
    "light import",
    "valid order",
    "idempotence",
    "truthful modified",
    "input untouched",
    "meaning kept",
)
Findings = dict[str, list[str]]

_IMPORT_ALONE = """
import sys, importlib_metadata, et_passkit
from et_passkit.discovery import load
for entry in importlib_metadata.entry_points(group="et_passkit"):
    if entry.name.casefold() == sys.argv[1]:
        plugin = load(entry)
        plugin.passes(et_passkit.Context(plugin.name))
        plugin.target() and plugin.target().missing()
print(*sorted({"torch", "executorch"} & sys.modules.keys()))
"""


def assert_conforms(plugin: str, *, graphs: int = 12, cases: tuple[Case, ...] = CORPUS) -> None:
    """Assert that `check_plugin` finds nothing."""
    __tracebackhide__ = True
    findings = check_plugin(plugin, graphs=graphs, cases=cases)
    if lines := [f"{check}: {found}" for check in CHECKS for found in findings[check]]:
        raise AssertionError("\n".join([f"{plugin} does not conform", *lines]))


def check_plugin(
    plugin: str, *, graphs: int = 12, cases: tuple[Case, ...] = CORPUS, seed: int = 0
) -> Findings:
    """Run every check on an installed plugin, and give what each found wrong.

    The plugin's passes run, on or off by default, in the full plan of each target that they serve.

    Args:
        plugin: The entry point's name; ``"name:chip"`` checks the plan for that chip.
        graphs: How many seeded random graphs to try after the ``cases``.
    """
    name = canonical(plugin.partition(":")[0])
    findings: Findings = {check: [] for check in CHECKS}
    if not any(found.name == name for found in discover()):
        plan(name)  # Raises the advice on unknown targets.
    try:
        plans = list(_plans(name, plugin))
    except PasskitError as error:
        findings["valid order"].append(str(error))
        return findings
    if heavy := _heavy_imports(name):
        findings["light import"].append(f"listing its passes imports {heavy}; use string factories")

    def examine(case: Case) -> None:
        for check, found in check_case(case, plans):
            if len(findings[check]) < 3:
                findings[check].append(found)

    for case in cases:
        examine(case)
    for_random_graphs(examine, graphs, seed)
    return findings


def for_random_graphs(
    action: Callable[[Case], None], count: int, seed: int, phrases: int = 5
) -> None:
    """Call an action on some `graphs`, the same ones for the same seed."""
    settings = hypothesis.settings(
        max_examples=max(count, 1),
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    @hypothesis.seed(seed)
    @settings
    @hypothesis.given(graphs(phrases))
    def run(case: Case) -> None:
        action(case)

    if count:
        run()


def check_case(case: Case, plans: list[Plan]) -> list[tuple[str, str]]:
    """The (check, finding) pairs for one model. What ExecuTorch alone gets wrong is left out."""
    try:
        exported = torch.export.export(*case.build(), dynamic_shapes=case.dynamic_shapes)
        stock = to_edge(exported).exported_program()
    except Exception:
        return []
    found: list[tuple[str, str]] = []
    aten, edge, delegate = Program(exported), Program(stock), Program(stock, "delegate")
    compared, ran = [aten, edge], []
    for full, given in itertools.product(plans, (aten, edge, delegate)):
        steps = (
            pre_quant_steps(full, aten) if given is aten else full._select(EDGE_STAGES, given.scope)
        )
        if (given, steps) in ran:  # The plans for two chips share most stages.
            continue
        ran.append((given, steps))
        result = _run_stage(full, steps, given, found)
        if given is not delegate and not any(same_program(result, other) for other in compared):
            compared.append(result)
            fault = _fault(case, result.source, full)
            if fault and not _fault(case, given.source, full):
                found.append(("meaning kept", fault))
    return [(check, f"{finding}\non {case}") for check, finding in dict.fromkeys(found)]


def _run_stage(
    full: Plan, steps: list[Step], program: Program, found: list[tuple[str, str]]
) -> Program:
    runner, original = Runner(full, program, None), program._fork()
    for step in steps:
        try:
            result = runner.run([step])
            claim = _claim(step, program)
            if result is not program and apply(step, result).program is not result:
                found.append(("idempotence", f"{step.name} changes its own result again"))
        except Exception as error:
            found.append(("meaning kept", describe(error)))
            break
        if not same_program(program, original):
            found.append(("input untouched", f"{step.name} edits the program that it is given"))
            break
        if claim is not None and claim != (result is not program):
            found.append(("truthful modified", f"{step.name} says modified={claim}"))
        if result is not program:
            program, original = result, result._fork()
    return program


def _fault(case: Case, program: ExportedProgram, full: Plan) -> str | None:
    """How a program differs from the eager model, as a module or on the runtime."""
    model, inputs = case.build()
    try:
        assert_same_meaning(model, program, inputs)
        if case.on_runtime:
            config = full.compile_config()
            convert = EdgeProgramManager if Program(program).is_edge else to_edge
            assert_same_meaning(model, convert(program, compile_config=config), inputs)
    except Exception as error:
        return str(error) if isinstance(error, AssertionError) else one_line(error)
    return None


def _claim(step: Step, program: Program) -> bool | None:
    """What a foreign pass says it did. A plain ExportPass leaves the answer to its base class."""
    graph_pass = step.build()
    inherited = isinstance(graph_pass, ExportPass) and type(graph_pass).call is ExportPass.call
    if isinstance(graph_pass, GraphPass) or inherited:
        return None
    return run_foreign(graph_pass, program._fork())[1]


def _plans(name: str, requested: str) -> Iterator[Plan]:
    own = (plugin for plugin in discover() if plugin.name == name)
    specs = [spec for plugin in own for _, spec in plugin.passes(Context(name))]
    others = {target for spec in specs for target in spec.targets} - {name, "core"}
    for target in (requested, *sorted(others)):
        offered = plan(target)
        optional = (step for step in offered.off if not step.spec.changes_interface)
        yield plan(target, enable={s.name for s in optional} & {spec.name for spec in specs})


def _heavy_imports(name: str) -> str:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _IMPORT_ALONE, name]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout.strip()
