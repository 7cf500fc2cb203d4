import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from executorch.exir import to_edge
from torch import nn

import et_passkit
from et_passkit import (
    Cost,
    Hunk,
    Location,
    NodeView,
    PasskitError,
    PassRecord,
    Remark,
    Report,
    Verdict,
)
from support import ROOT

HOSTILE = (
    "<img src=x onerror=\"document.title='ran'\"></svg></pre><script>document.title='ran'</script>"
)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, x):
        y = self.conv(x.sin().clone())
        return y.relu() + y


@pytest.fixture(scope="module")
def report():
    plan = et_passkit.plan(
        "samsung", only=["core.remove_redundant_ops", "samsung.fuse_conv_activation"]
    )
    plan.transform(to_edge(torch.export.export(Model(), (torch.randn(1, 3, 4, 4),))))
    plan.report.cost, plan.report.stock_cost = (
        Cost(1, 0, 500, "cycles", 8),
        Cost(2, 3, 1000, "cycles", 9),
    )
    return plan.report


def test_a_record_says_what_changed_and_why_not(report):
    removal, fusion = report.passes
    assert (removal.rewrites, removal.removed, removal.verdict.status) == (
        1,
        {"_clone_dim_order": 1},
        "verified",
    )
    assert removal.diff.splitlines()[1].startswith(
        "- dim_order_ops__clone_dim_order_default: float32[1, 3, 4, 4] ="
    )
    (remark,) = fusion.remarks
    line = Model.forward.__code__.co_firstlineno + 1
    assert str(remark) == f"conv2d at test_report.py:{line} not fused: its output has 2 users"
    assert remark.location.code == "y = self.conv(x.sin().clone())"
    assert str(remark) in str(report)


def test_a_remark_names_the_layer_where_all_the_code_is_from_torch():
    plan = et_passkit.plan("xnnpack")
    layers = nn.Sequential(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)))
    plan.pre_quant(torch.export.export(layers, (torch.randn(2, 3, 4, 4),)))
    assert "batch_norm at layer 0.1 not folded: it is in training mode" in str(plan.report)


def test_json_loses_nothing(report):
    assert Report.from_json(report.to_json()) == report


def holds(written, stored):
    """Whether all that was stored is there, beside the fields of later versions."""
    if isinstance(stored, dict):
        return all(key in written and holds(written[key], item) for key, item in stored.items())
    if isinstance(stored, list):
        return len(written) == len(stored) and all(map(holds, written, stored))
    return written == stored


def test_version_1_still_opens_whole():
    text = (ROOT / "tests/stored/report-v1.json").read_text()
    stored, written = json.loads(text), json.loads(Report.from_json(text).to_json())
    assert holds(written, stored | {"version": written["version"]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<html>", "not JSON"),
        ("[]", "not an et-passkit report"),
        ('{"format": "et-passkit report", "version": 99}', "Upgrade et-passkit"),
        ('{"format": "et-passkit report", "version": 1}', "damaged"),
    ],
)
def test_other_files_are_refused(text, message):
    with pytest.raises(PasskitError, match=message):
        Report.from_json(text)


class Page(HTMLParser):
    """The page as headless Chromium holds it after loading."""

    def __init__(self, html, folder):
        super().__init__()
        browser = shutil.which("chromium") or shutil.which("google-chrome")
        if browser is None:
            pytest.skip("needs chromium on PATH")
        (file := folder / "report.html").write_text(html, encoding="utf-8")
        off = ("gpu", "background-networking", "component-update", "sync", "quic")
        flags = ["--headless", "--no-first-run", "--dump-dom", *(f"--disable-{x}" for x in off)]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        command = [browser, *flags, f"--user-data-dir={folder / 'profile'}", file.as_uri()]
        self.tags, self.text = [], ""
        self.feed(
            subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
        )

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_shows_the_summary_the_chart_remarks_and_pictures(report, tmp_path):
    page = Page(report.to_html("model"), tmp_path)
    places = [
        page.text.index(text) for text in ("Verdict", "0.50 of stock", "its output has 2 users")
    ]
    assert places == sorted(places)
    assert "y = self.conv(x.sin().clone())" in page.text
    bars = [
        attributes["style"] for _, attributes in page.tags if "bar" in attributes.get("class", "")
    ]
    assert bars == ["width: 100.0%", "width: 50.0%"]
    assert "svg" in dict(page.tags)
    links = [
        value
        for _, attributes in page.tags
        for key, value in attributes.items()
        if key in ("src", "href")
    ]
    assert all(link.startswith("#") for link in links)


def test_a_huge_report_stays_small_and_the_text_of_users_stays_text(tmp_path):
    place = Location(HOSTILE, 1, HOSTILE)
    nodes = [
        NodeView(f"n{i}", HOSTILE, (f"n{i - 1}", HOSTILE), HOSTILE, HOSTILE) for i in range(5000)
    ]
    hunks = (Hunk(tuple(nodes), tuple(nodes), place), *(Hunk((node,), (), place) for node in nodes))
    remarks = tuple(Remark(node.name, HOSTILE, node.name, place) for node in nodes)
    record = PassRecord(
        HOSTILE,
        HOSTILE,
        "layout",
        "program",
        Verdict("failed", HOSTILE),
        added={HOSTILE: 1},
        hunks=hunks,
        remarks=remarks,
    )
    page = Page(Report(HOSTILE, [record], Cost(1, 0, 5, HOSTILE)).to_html(HOSTILE), tmp_path)
    assert not {"img", "script"} & dict(page.tags).keys()
    assert HOSTILE in page.text
    assert "n4999" in page.text
    assert len(page.tags) < 3000


@pytest.mark.parametrize(
    ("field", "wrong"), [("verdict", {"status": "FAILED!"}), ("stage", "late"), ("rewrites", "3")]
)
def test_a_value_that_no_release_writes_is_refused(report, field, wrong):
    stored = json.loads(report.to_json())
    stored["passes"][1][field] = wrong
    with pytest.raises(PasskitError, match=rf"damaged.*passes\[1\]\.{field}"):
        Report.from_json(json.dumps(stored))


def test_version_2_still_opens_whole():
    text = (ROOT / "tests/stored/report-v2.json").read_text()
    opened = Report.from_json(text)
    assert opened.passes[0].caveat == "approximates to 0.05, assumes finite values"
    assert opened.accuracy.layers[0].location.line == 7 and opened.passes[-1].is_audited
    assert holds(json.loads(opened.to_json()), json.loads(text) | {"version": 3})


def test_version_3_still_opens_whole():
    text = (ROOT / "tests/stored/report-v3.json").read_text()
    assert (opened := Report.from_json(text)).io.inputs[0].max_shape == (64, 16)
    assert holds(json.loads(opened.to_json()), json.loads(text))
