import json
import shutil

import pytest
import torch
from executorch.exir import to_edge
from torch.export import Dim

import et_passkit
from et_passkit import PassError, PasskitError, VerificationError, engine
from et_passkit.running.reproducer import Reproducer
from et_passkit.testing import Case
from support import ROOT, SMALL, WRONG_PLUGIN, export, operators


def long_model(m, x):
    m.state.add_(1)
    for _ in range(6):
        x = (x * 0.5 + m.state).cos()
    return SMALL.forward(m, x).sigmoid() * 2


LONG = Case(
    "long",
    long_model,
    parts={**SMALL.parts, "state": lambda: torch.zeros(8)},
    dynamic_shapes=({0: Dim("n", max=8)},),
)


@pytest.fixture(autouse=True)
def site(install):
    return install("acme", WRONG_PLUGIN)


def fail(entrance, tmp_path, name="acme.relu_to_tanh", **options):
    made = et_passkit.plan("acme", only=[name], reproducers=tmp_path / "échecs here", **options)
    with pytest.raises(PassError, match="A reproducer is in") as raised:
        entrance(made)
    return raised.value.reproducer


@pytest.mark.parametrize(
    "entrance",
    [
        lambda made: made.pre_quant(export(LONG)),
        lambda made: made.pre_quant(export(LONG).module()),
        lambda made: made.transform(to_edge(export(LONG))),
        lambda made: made.preprocess(to_edge(export(LONG)).exported_program()),
    ],
    ids=["program", "module", "edge", "delegate"],
)
def test_a_mismatch_replays_and_shrinks_to_its_node(entrance, tmp_path):
    folder = fail(entrance, tmp_path)
    small = et_passkit.shrink(folder)
    for either in (folder, small):
        with pytest.raises(VerificationError, match=r"acme\.relu_to_tanh of et-passkit-acme"):
            et_passkit.replay(either)
    assert operators(Reproducer.read(small).program) == ["relu"]
    with pytest.raises(PasskitError, match="exists already"):
        et_passkit.shrink(folder)


def test_annotations_options_and_non_core_operators_survive(tmp_path):
    edge = et_passkit.plan("qualcomm").transform(to_edge(export(SMALL)))
    edge = et_passkit.plan("arm", only=["arm.annotate_channels_last"]).transform(edge)
    options = {"acme.crash": {"key": "tosa_dim_order"}}
    folder = fail(lambda made: made.transform(edge), tmp_path, "acme.crash", options=options)
    with pytest.raises(PassError, match=r"KeyError: \(0, 2, 3, 1\)"):
        et_passkit.replay(et_passkit.shrink(folder))
    assert "pixel_unshuffle" in operators(Reproducer.read(folder).program)


def test_version_1_still_replays():
    folder = ROOT / "tests/stored/reproducer-v1"
    with pytest.raises(PassError, match=r"KeyError: \(0, 2, 3, 1\)"):
        et_passkit.replay(folder)


def test_version_2_still_opens_whole():
    """Qualcomm's tests replay it."""
    folder = ROOT / "tests/stored/reproducer-v2"
    opened = Reproducer.read(folder)
    assert (opened.manifest.target, opened.manifest.limit_db) == ("qualcomm:sm8650", 20)
    assert opened.program.module()(*opened.inputs)[0].shape == (1, 8, 2, 2)
    with pytest.raises(PasskitError, match="was bisected when it was written"):
        et_passkit.shrink(folder)


def test_a_mended_pass_replays_cleanly(tmp_path, monkeypatch):
    folder = fail(lambda made: made.pre_quant(export(SMALL)), tmp_path)
    monkeypatch.setattr("et_passkit_acme.ReluToTanh.anchors", ())
    assert et_passkit.replay(folder).verdict == "unchanged"
    with pytest.raises(PasskitError, match="no longer fails"):
        et_passkit.shrink(folder)


def test_bad_folders_say_the_way_out(tmp_path):
    first, second = (fail(lambda made: made.pre_quant(export(SMALL)), tmp_path) for _ in range(2))
    with pytest.raises(PasskitError, match=r"Name one of .*acme\.relu_to_tanh-1"):
        et_passkit.replay(first.parent)
    (first / "program.pt2").write_bytes(b"PK")
    with pytest.raises(PasskitError, match="cannot be read"):
        et_passkit.replay(first)
    manifest = second / "reproducer.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(PasskitError, match="Upgrade et-passkit"):
        et_passkit.replay(second)


def test_an_annotation_of_a_class_that_has_moved_still_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/reproducer-v1", tmp_path / "old")
    extras = torch.load(folder / "extras.pt", weights_only=False)
    extras["options"]["acme.crash"]["key"] = [et_passkit.Context("acme"), engine.QuantParams]
    torch.save(extras, folder / "extras.pt", _use_new_zipfile_serialization=False)
    pickled = (folder / "extras.pt").read_bytes()
    for new, old in ((b"et_passkit.contracts.spec", b"et_passkit.spec"), (b"QuantParams", b"Grid")):
        assert new in pickled
        pickled = pickled.replace(new, old)
    (folder / "extras.pt").write_bytes(pickled)
    assert Reproducer.read(folder).options == extras["options"]
