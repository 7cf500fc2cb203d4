"""``et-passkit plugins``, ``plan``, ``parts``, ``presets`` and ``options``"""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import et_passkit
from et_passkit.api.plan import schedule_of
from et_passkit.contracts.spec import AUTO, FLOAT, INT8
from et_passkit.contracts.step import Step
from et_passkit.planning.catalog import catalog
from et_passkit.planning.discovery import Plugin, discover
from et_passkit.planning.target_options import options_of
from et_passkit.reporting.tables import format_table


def plugins(as_json: bool) -> None:
    found = [_describe(plugin) for plugin in discover()]
    if as_json:
        print(json.dumps(found, indent=1))
        return
    columns = ("name", "distribution", "version", "targets", "passes", "toolchain")
    _print_table(columns, ([plugin[column] for column in columns] for plugin in found))
    for plugin in found:
        if plugin["chips"]:
            print(f"{plugin['name']} chips: {_cell(plugin['chips'])}")
        if problem := plugin["error"] or plugin["missing"]:
            print(f"{plugin['name']}: {problem}")


def plan(
    target: str, enable: list[str], disable: list[str], board: dict[str, str], as_json: bool
) -> None:
    made = et_passkit.plan(target, target_options=board, enable=enable, disable=disable)
    on, off = ([_step(step) for step in steps] for steps in (made.steps, made.off))
    if as_json:
        print(json.dumps({"target": made.target, "passes": on, "off": off}, indent=1, default=repr))
    else:
        columns = ("stage", "name", "owner", "summary", "position")
        _print_table(columns, ([step[column] for column in columns] for step in on))
        for name, summary in {step["name"]: step["summary"] for step in off}.items():
            print(f"off: {name} ({summary})")
    for fault in schedule_of(made).catalog.faults:
        print(f"Skipped: {fault}", file=sys.stderr)


def parts(target: str, as_json: bool) -> None:
    offers = (offer for own in catalog(target).parts.offers.values() for offer in own.values())
    _show(
        [(o.part.kind, o.part.name, o.distribution, o.part.summary) for o in offers],
        "kind name distribution summary",
        as_json,
    )


def presets(target: str, as_json: bool) -> None:
    found = catalog(target)
    mix = " and ".join(filter(None, (INT8, found.target.wide_preset)))
    rows = {name: (p.summary, [*p.all_passes]) for name, p in found.parts.presets.items()}
    rows |= {FLOAT: ("Not quantized", []), AUTO: (f"The fastest use of {mix} within a budget", [])}
    _show([(name, *rows[name]) for name in found.parts.quantizers], "name summary passes", as_json)


def options(target: str, as_json: bool) -> None:
    declared = options_of(catalog(target).target).values()
    rows = [(o.name, o.kind.__name__.lower(), o.summary, [*o.choices]) for o in declared]
    _show(rows, "name kind summary choices", as_json)


def _show(rows: Sequence[Sequence[Any]], columns: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps([dict(zip(columns.split(), row, strict=True)) for row in rows], indent=1))
    else:
        _print_table(columns.split(), rows)


def _print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    # A pipe gets one line for each row.
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    print(format_table(columns, (list(map(_cell, row)) for row in rows), width))


def _describe(plugin: Plugin) -> dict[str, Any]:
    found: dict[str, Any] = {
        **{"name": plugin.name, "distribution": plugin.distribution, "version": plugin.version},
        **{"targets": [], "chips": [], "passes": 0, "toolchain": "unknown"},
        **{"missing": None, "error": None},
    }
    try:
        specs = [step.spec for step in plugin.steps(et_passkit.Context(plugin.name))]
        target = plugin.target()
        missing = target.missing() if target else None
    except Exception as error:
        return found | {"error": str(error)}
    declared = target and target.toolchain != et_passkit.Target.toolchain
    return found | {
        "targets": sorted({plugin.name, *(name for spec in specs for name in spec.targets)}),
        "chips": list(target.chips) if target else [],
        "passes": len({spec.name for spec in specs}),
        "toolchain": "missing" if missing else "present" if declared else "none",
        "missing": missing,
    }


def _step(step: Step) -> dict[str, Any]:
    return {
        "stage": step.stage,
        "name": step.name,
        "owner": step.distribution,
        "version": step.version,
        "summary": step.spec.summary,
        "position": step.placement,
        "options": dict(step.spec.options),
    }


def _cell(content: Any) -> str:
    return ", ".join(content) if isinstance(content, list) else str(content)
