"""What every plugin must be like, as checks that a vendor can run on its own."""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

from et_passkit.api.plan import Plan, plan
from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import Context, canonical
from et_passkit.planning.discovery import discover
from et_passkit.testing.case_checks import EXPORTS, Finding, check_case
from et_passkit.testing.cases import Case
from et_passkit.testing.corpus import CORPUS
from et_passkit.testing.random_graphs import for_random_graphs
from et_passkit.testing.target_checks import MODELS, SHIPS, findings_of, shipments

CHECKS = (
    "light import",
    "valid order",
    EXPORTS,
    "idempotence",
    "truthful modified",
    "input untouched",
    "meaning kept",
)
Findings = dict[str, list[str]]
_FINDINGS_KEPT = 3  # For each check. One fault shows on many models, and each prints its source.
_work: list[tuple[Case, list[Plan]]] = []
"""What a worker process was forked with. Cases hold lambdas, and cannot be sent to it."""

_IMPORT_ALONE = """
import sys, importlib_metadata, et_passkit
from et_passkit.planning.discovery import load
for entry in importlib_metadata.entry_points(group="et_passkit"):
    if entry.name.casefold() == sys.argv[1]:
        plugin = load(entry)
        plugin.steps(context := et_passkit.Context(plugin.name)), plugin.parts(context)
        plugin.target() and plugin.target().missing()
print(*sorted({"torch", "executorch"} & sys.modules.keys()))
"""


def assert_conforms(
    plugin: str,
    *,
    graphs: int = 12,
    cases: tuple[Case, ...] = CORPUS,
    models: tuple[Case, ...] = MODELS,
) -> None:
    """Assert that `check_plugin` finds nothing."""
    __tracebackhide__ = True
    findings = check_plugin(plugin, graphs=graphs, cases=cases, models=models)
    if lines := [f"{check}: {found}" for check in findings for found in findings[check]]:
        raise AssertionError("\n".join([f"{plugin} does not conform", *lines]))


def check_plugin(
    plugin: str,
    *,
    graphs: int = 12,
    cases: tuple[Case, ...] = CORPUS,
    models: tuple[Case, ...] = MODELS,
    seed: int = 0,
    processes: int = 1,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Findings:
    """Run every check on an installed plugin, and give what each found wrong.

    The plugin's passes run, on or off by default, in the full plan of each target that they serve.

    Args:
        plugin: The entry point's name; ``"name:chip"`` checks the plan for that chip.
        graphs: How many seeded random graphs to try after the ``cases``.
        models: What is lowered and run in every preset, if the plugin declares a target. Their
            inputs are float32 tensors.
        processes: How many forked processes share the models.
        progress: Is told how many models are done, and of how many.
    """
    name = canonical(plugin.partition(":")[0])
    findings: Findings = {check: [] for check in CHECKS}
    if not (own := [found for found in discover() if found.name == name]):
        plan(name)  # Raises the advice on unknown targets.
    try:
        plans = list(_plans(name, plugin))
    except PasskitError as error:
        findings["valid order"].append(str(error))
        return findings
    if heavy := _heavy_imports(name):
        findings["light import"].append(f"listing its passes imports {heavy}; use string factories")

    drawn: list[Case] = []
    for_random_graphs(drawn.append, graphs, seed)
    to_ship = shipments(plugin, models) if any(found.target() for found in own) else []
    total, tried = len(cases) + len(drawn) + len(to_ship), 0
    progress(0, total)
    for position, found in enumerate(_check_each([*cases, *drawn], plans, processes)):
        # Export rejects a random graph now and then, which says nothing about the plugin.
        if position >= len(cases):
            tried += all(check != EXPORTS for check, _ in found)
            found = [(check, finding) for check, finding in found if check != EXPORTS]
        for check, finding in found:
            findings[check] = [*findings[check], finding][:_FINDINGS_KEPT]
        progress(position + 1, total)
    if drawn and not tried:
        findings[EXPORTS].append(f"none of the {len(drawn)} random graphs does; try more")
    for done, faults in enumerate(findings_of(to_ship), total - len(to_ship) + 1):
        findings[SHIPS] = [*findings.get(SHIPS, []), *faults][:_FINDINGS_KEPT]
        progress(done, total)
    return findings


def _check_each(cases: list[Case], plans: list[Plan], processes: int) -> Iterator[list[Finding]]:
    work = [(case, plans) for case in cases]
    if processes < 2 or len(cases) < 2 or sys.platform != "linux":
        yield from (check_case(*job) for job in work)
        return
    yield check_case(*work[0])  # Before the fork, so that torch's lazy imports happen only once.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(processes, context, _work.extend, (work,)) as pool:
        yield from pool.map(_check_job, range(1, len(work)))


def _check_job(index: int) -> list[Finding]:
    return check_case(*_work[index])


def _plans(name: str, requested: str) -> Iterator[Plan]:
    own = (plugin for plugin in discover() if plugin.name == name)
    specs = [step.spec for plugin in own for step in plugin.steps(Context(name))]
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
