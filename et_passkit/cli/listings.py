"""``et-passkit plugins``, ``plan``, ``presets`` and ``options``"""

from __future__ import annotations

import json
import sys
from typing import Any

import et_passkit
from et_passkit.api.plan import pipeline_of
from et_passkit.contracts.spec import AUTO, FLOAT, INT8
from et_passkit.contracts.step import Step
from et_passkit.planning.catalog import catalog
from et_passkit.planning.discovery import Plugin, discover
from et_passkit.planning.presets import presets_of
from et_passkit.planning.target_options import options_of


def plugins(as_json: bool) -> None:
    found = [_describe(plugin) for plugin in discover()]
    if as_json:
        print(json.dumps(found, indent=1))
        return
    from et_passkit.cli.terminal import print_table

    columns = ("name", "distribution", "version", "targets", "passes", "toolchain")
    print_table(columns, ([_cell(plugin[column]) for column in columns] for plugin in found))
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
        from et_passkit.cli.terminal import print_table

        columns = ("stage", "name", "owner", "summary", "position")
        print_table(columns, ([step[column] for column in columns] for step in on))
        for name, summary in {step["name"]: step["summary"] for step in off}.items():
            print(f"off: {name} ({summary})")
    for fault in pipeline_of(made).catalog.faults:
        print(f"Skipped: {fault}", file=sys.stderr)


def presets(target: str, as_json: bool) -> None:
    found = catalog(target)
    rows = [
        {"name": preset.name, "summary": preset.summary, "passes": list(preset.passes)}
        for preset in presets_of(found).values()
    ]
    mix = " and ".join(filter(None, (INT8, found.target.wide_preset)))
    rows += [
        {"name": FLOAT, "summary": "Not quantized", "passes": []},
        {"name": AUTO, "summary": f"The fastest use of {mix} within a budget", "passes": []},
    ]
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    from et_passkit.cli.terminal import print_table

    print_table(
        ("name", "summary", "adds passes"), (list(map(_cell, row.values())) for row in rows)
    )


def options(target: str, as_json: bool) -> None:
    rows = [
        {
            "name": o.name,
            "kind": o.kind.__name__.lower(),
            "summary": o.summary,
            "choices": [*o.choices],
        }
        for o in options_of(catalog(target).target).values()
    ]
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    from et_passkit.cli.terminal import print_table

    print_table(list(rows[0]), (list(map(_cell, row.values())) for row in rows))


def _describe(plugin: Plugin) -> dict[str, Any]:
    found: dict[str, Any] = {
        **{"name": plugin.name, "distribution": plugin.distribution, "version": plugin.version},
        **{"targets": [], "chips": [], "passes": 0, "toolchain": "unknown"},
        **{"missing": None, "error": None},
    }
    try:
        specs = [spec for _, spec in plugin.passes(et_passkit.Context(plugin.name))]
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
