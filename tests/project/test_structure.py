"""The public surface changes only as announced, and rules that import-linter cannot see hold."""

import ast
import importlib
import inspect
import json
import re

import pytest
import surface

import et_passkit
from support import ROOT

CHANGELOG = (ROOT / "CHANGELOG.md").read_text()
RELEASES = sorted((ROOT / "tests/stored").glob("surface-*.json"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)
def test_the_changelog_names_all_that_is_gone_since_a_release(release):
    since, heading, _ = CHANGELOG.partition(f"\n## {release.stem.removeprefix('surface-')}\n")
    changes = "".join(re.findall(r"^\| (.*?) \|", since, re.MULTILINE))
    assert heading
    assert surface.unannounced(json.loads(release.read_text()), surface.surface(), changes) == []


def test_the_changelog_begins_with_this_release():
    assert re.search(r"^## (.*)", CHANGELOG, re.MULTILINE)[1] == et_passkit.__version__


@pytest.mark.parametrize(
    ("changelog", "left"),
    [
        ("`Old`, `Kept.run` and `Kept(size=...)`", []),
        ("`Kept`, `Old.run`", ["m.Kept.run is gone", "m.Kept: size is gone", "m.Old is gone"]),
    ],
)
def test_a_break_is_announced_by_its_own_name(changelog, left):
    released = {"m.Old": "", "m.Old.run": "", "m.Kept": "size", "m.Kept.run": ""}
    assert surface.unannounced(released, {"m.Kept": ""}, changelog) == left


@pytest.mark.parametrize(
    ("now", "problem"),
    [
        ({}, "f is gone"),
        ({"f": "a b="}, "f: c is gone"),
        ({"f": "b= a *c="}, "f: a has moved"),
        ({"f": "a *b= *c="}, "f: b has moved"),
        ({"f": "a b *c="}, "f: b is no longer optional"),
        ({"f": "a b= *c= *d"}, "f: d is new and required"),
    ],
)
def test_each_kind_of_break_is_noticed(now, problem):
    assert problem in surface.breaks({"f": "a b= *c="}, now)


def test_every_type_that_is_returned_can_be_imported():
    public = [item for _, item in surface.public_objects()]
    ours = [item for item in public if inspect.isfunction(item) or inspect.isclass(item)]
    returned = {
        cls for item in filter(surface.is_ours, ours) for cls in surface.returned_classes(item)
    }
    assert {"Step", "PassRecord", "Tuning", "QuantParams"} <= {cls.__name__ for cls in returned}
    assert [cls for cls in returned if cls not in ours] == []


def test_plugins_import_only_the_names_in_all():
    files = [*ROOT.glob("[pe][lx]*/*/et_passkit_*/**/*.py")]
    imports = [
        (file, node)
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "et_passkit"
    ]
    assert imports
    for file, node in imports:
        assert node.module in surface.MODULES, file
        assert {alias.name for alias in node.names} <= {
            *importlib.import_module(node.module).__all__
        }, file


def test_the_code_of_the_host_names_no_vendor():
    """Comments and docstrings may, to give an example or a reason."""
    vendors = re.compile(
        r"\b(arm|ethos|vela|tosa|samsung|enn|qualcomm|openvino|qnn|htp|activation)\b", re.I
    )
    for file in (ROOT / "et_passkit").rglob("*.py"):
        tree = ast.parse(file.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""
        assert not vendors.findall(ast.unparse(tree).replace("_activation", "")), file
