"""Every plugin's table of internals holds, and a change upstream is never silent."""

import ast
import importlib
import json
import re

import pytest
from executorch.backends.xnnpack._passes import XNNPACKPassManager
from torch import nn

import et_passkit
from et_passkit import Internal, PasskitError
from support import ROOT, seeded

SOURCES = [*ROOT.glob("et_passkit/**/*.py"), *ROOT.glob("plugins/*/et_passkit_*/**/*.py")]
TABLES = [
    re.sub(r"^plugins\.\w+\.", "", ".".join(file.relative_to(ROOT).with_suffix("").parts))
    for file in sorted(SOURCES)
    if file.name == "patches.py"
]


@pytest.mark.parametrize("table", TABLES)
def test_each_entry_is_there_with_its_parameters(table):
    entries = [e for e in vars(importlib.import_module(table)).values() if isinstance(e, Internal)]
    assert entries
    for entry in entries:
        assert entry.load() is not None and entry.why
        assert not entry.within or callable(Internal(entry.within, entry.why).load())


def test_nothing_is_wrapped_or_privately_imported_outside_the_tables():
    found = []
    for file in (file for file in SOURCES if file.name not in ("internals.py", "patches.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                found += re.findall(r".*[ .]_[a-zA-Z].*", ast.unparse(node).partition(" as ")[0])
            elif isinstance(node, ast.Call):
                found += re.findall(r"^(?:Internal|.*\.intercept)$", ast.unparse(node.func))
    assert len(TABLES) == 5 and found == []


def call(original, *args):
    return original(*args)


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        (Internal("json:dumped", "Why"), "is gone"),
        (Internal("jsn:dumps", "Why"), "is gone"),
        (Internal("json:dumps", "Why", parameters="item"), r"no longer takes \(item\)"),
        (Internal("json:loads", "Why"), "was never called"),
        (Internal("json:loads", "Why", within="json:dumps"), "was never called"),
    ],
)
def test_a_function_that_has_moved_is_an_error(entry, problem):
    with pytest.raises(PasskitError, match=f"{problem}.*Why. Install"), entry.wrapped(call):
        json.dumps([])


@pytest.mark.parametrize("excuse", [{"within": "json:dump"}, {"may_be_idle": True}])
def test_a_wrap_may_be_idle_where_nothing_depends_on_it(excuse):
    original = json.loads
    with Internal("json:loads", "Why", **excuse).wrapped(call):
        assert json.loads is not original
    assert json.loads is original


def test_a_backend_that_no_longer_reaches_its_seam_stops_the_lowering(offer, monkeypatch):
    class Elsewhere(XNNPACKPassManager):
        transform = XNNPACKPassManager.transform

    spec = "PassSpec('acme.a', lambda: id, targets=['xnnpack'], scopes=['delegate'])"
    offer("acme", post_quant_passes=spec)
    monkeypatch.setattr(
        "executorch.backends.xnnpack.xnnpack_preprocess.XNNPACKPassManager", Elsewhere
    )
    model, batches = seeded(lambda: nn.Linear(4, 4), (1, 4))
    with pytest.raises(PasskitError, match=r"XNNPACKPassManager\.transform was never called"):
        et_passkit.lower(model, batches[0], "xnnpack")
