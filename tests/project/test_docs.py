"""The manual's examples run, its links lead somewhere, and its reference is true."""

import ast
import inspect
import re
import runpy

import pytest

from et_passkit import engine
from support import ROOT

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, *sorted(ROOT.glob("C*.md")), *sorted(ROOT.glob("[pe]*/*/README.md"))]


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


@pytest.mark.main_version
def test_the_generated_pages_are_up_to_date():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()
    assert [name for name in pages if pages[name] != (ROOT / "docs" / name).read_text()] == []


def test_troubleshooting_quotes_real_messages():
    files = [*ROOT.glob("et_passkit/**/*.py"), *ROOT.glob("plugins/*/et_passkit_*/**/*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert quoted and [words for words in quoted if words not in texts] == []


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
