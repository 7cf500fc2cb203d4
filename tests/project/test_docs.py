"""The manual's examples run, its links lead somewhere, and its reference is true."""

import ast
import re

import pytest

import et_passkit
from docs import generate
from et_passkit import engine
from support import ROOT, code_blocks

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_HERE = [page for page in MANUAL if page.name != "chat.md"]  # See test_tutorial.py.
PAGES = [*MANUAL, *sorted(ROOT.glob("C*.md")), *sorted(ROOT.glob("[pe]*/*/README.md"))]


@pytest.mark.main_version
@pytest.mark.parametrize("page", filter(code_blocks, RUN_HERE), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "manual"}
    exec(compile("\n".join(code_blocks(page)), page.name, "exec"), scope)
    assert len(scope) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


@pytest.mark.main_version
def test_the_generated_pages_are_up_to_date():
    pages = generate.pages()
    assert [name for name in pages if pages[name] != (ROOT / "docs" / name).read_text()] == []


def test_troubleshooting_quotes_real_messages():
    files = [*ROOT.glob("et_passkit/**/*.py"), *ROOT.glob("plugins/*/et_passkit_*/**/*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert quoted and [words for words in quoted if words not in texts] == []


def test_every_name_of_the_engine_is_explained():
    page = (ROOT / "docs/engine.md").read_text()
    assert set(re.findall(r"^### (.*)", page, re.MULTILINE)) == set(engine.__all__)
    assert not re.findall(r"(.* -> .*)\n```\n\n(?:```py\n\w+\.|#)", page)


def test_every_trait_is_explained():
    page, plan = (ROOT / "docs/passes.md").read_text(), et_passkit.plan("core")
    specs = [step.spec for step in (*plan.steps, *plan.off) if "when" in step.spec.takes]
    assert specs
    for spec in specs:
        table = page.partition(f"### {spec.name}\n")[2].partition("| Traits |")[2].split("\n\n")[0]
        names = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*?\|", table, re.MULTILINE)))
        assert sorted(names) == sorted(spec.takes["when"].__self__.traits)


def test_the_pass_that_is_explained_is_the_one_that_new_plugin_writes():
    template = (ROOT / "et_passkit/cli/plugin_template/fuse_silu.py.in").read_text()
    assert template.partition("\n\n")[2] in code_blocks(ROOT / "docs/first-plugin.md")
