"""The manual's examples run, its links lead somewhere, and its reference is true."""

import dataclasses
import inspect
import re

import pytest

import et_passkit
from et_passkit import engine
from et_passkit.contracts import hookspecs
from et_passkit.planning.discovery import discover
from support import ROOT

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, *sorted(ROOT.glob("C*.md")), *sorted(ROOT.glob("[pe]*/*/README.md"))]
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
        if not chip.startswith("cortex-m")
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
    sections = REFERENCE.partition("## Results")[0]
    hooks = [name for name, item in vars(hookspecs).items() if hasattr(item, "et_passkit_spec")]
    records = (et_passkit.PassSpec, et_passkit.Target, et_passkit.Context)
    fields = [field.name for record in records for field in dataclasses.fields(record)]
    assert len(hooks) == 6
    assert re.findall(r"^\| `(\w+)` \|", sections, re.MULTILINE) == hooks + fields


def signature(item):
    """As the reference writes it: no annotations, no self, and no brackets for a plain value."""
    if not callable(item) or item is engine.Refusal:
        return ""
    found = inspect.signature(item)
    kept = (p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self")
    return str(inspect.Signature(list(kept)))


def test_the_engine_reference_has_every_name_with_its_signature():
    page = (ROOT / "docs/engine.md").read_text()
    expected = set()
    for name in engine.__all__:
        expected.add(name + signature(item := getattr(engine, name)))
        for member in vars(item) if inspect.isclass(item) else ():
            is_field = member in inspect.get_annotations(item)
            if not member.startswith("_") and not is_field and f"{name}.{member}" != "Rewrite.run":
                expected.add(f"{name}.{member}{signature(getattr(item, member))}")
    assert set(re.findall(r"^\| `(.*?)` \|", page, re.MULTILINE)) == expected


def test_the_pass_that_is_explained_is_the_one_that_new_plugin_writes():
    template = (ROOT / "et_passkit/cli/plugin_template/fuse_silu.py.in").read_text()
    assert template.partition("\n\n")[2] in examples(ROOT / "docs/plugins.md")
