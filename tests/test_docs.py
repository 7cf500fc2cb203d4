"""The manual's examples run, its links lead somewhere, and its reference is true."""

import ast
import dataclasses
import re

import pytest

import et_passkit
from et_passkit import engine, hookspecs, layout
from et_passkit.discovery import discover
from support import ROOT

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("[pe]*/*/README.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.main_version
@pytest.mark.parametrize("page", filter(examples, MANUAL), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "manual"}
    exec(compile("\n".join(examples(page)), page.name, "exec"), scope)
    assert len(scope) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_lists_every_pass_as_it_is():
    targets = [plugin for plugin in discover() if plugin.name != "core"]
    plans = [
        et_passkit.plan(f"{plugin.name}:{chip}")
        for plugin in targets
        for chip in ("", *plugin.target().chips)
    ]
    steps = [step for plan in plans for step in (*plan.steps, *plan.off)]
    rows = []
    for name, spec in sorted({step.name: step.spec for step in steps}.items()):
        stages = dict.fromkeys(step.stage for step in steps if step.name == name)
        on = [plan.context.target for plan in plans if name in {step.name for step in plan.steps}]
        everywhere = [plan.context.target for plan in plans]
        where = {t: t if on.count(t) == everywhere.count(t) else f"some {t} chips" for t in on}
        options = ", ".join(f"`{option}`" for option in spec.options)
        cells = (
            f"`{name}`",
            ", ".join(sorted(stages, key=list(hookspecs.STAGE_HOOKS).index)),
            ", ".join(where.values()) or "none",
            "yes" * spec.tunable,
            options,
            spec.summary,
        )
        rows.append(f"| {' | '.join(cells)} |")
    listed = re.findall(r"^\| `\w+\.\w+` \|.*", REFERENCE, re.MULTILINE)
    assert listed == rows, "The table should be:\n" + "\n".join(rows)


def test_the_reference_lists_every_hook_and_field():
    hooks = [name for name, item in vars(hookspecs).items() if hasattr(item, "et_passkit_spec")]
    records = (et_passkit.PassSpec, et_passkit.Target, et_passkit.Context)
    fields = [field.name for record in records for field in dataclasses.fields(record)]
    assert len(hooks) == 5
    assert re.findall(r"^\| `(\w+)` \|", REFERENCE, re.MULTILINE) == hooks + fields


def test_plugins_use_only_the_public_api_of_the_host():
    public = {"et_passkit": et_passkit, "et_passkit.engine": engine, "et_passkit.layout": layout}
    for file in ROOT.glob("[pe][lx]*/*/et_passkit_*/**/*.py"):
        own = next(part for part in file.parts if part.startswith("et_passkit_"))
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("et_passkit"):
                if node.module.partition(".")[0] == own:
                    continue
                assert node.module in public, file
                assert {alias.name for alias in node.names} <= set(public[node.module].__all__), (
                    file
                )
