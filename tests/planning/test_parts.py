"""Which parts a chip has, and how a user's choice among them can fail."""

import json

import pytest
from typer.testing import CliRunner

import et_passkit
from et_passkit import Part, PasskitError
from et_passkit.cli import app
from support import HTP, SMALL, U55, lower_on_example

GIVES = """
from et_passkit import Part, Preset

@hookimpl
def declare_parts(context):
    return [{}]
"""
BOARD = "Part('simulator', 'Board', 'acme:Board', targets=['arm'])"


def listed(target):
    found = {}
    for part in json.loads(CliRunner().invoke(app, ["parts", target, "--json"]).stdout):
        found.setdefault(part["kind"], {})[part["name"]] = part["distribution"]
    return found


@pytest.mark.parametrize(
    ("target", "presets", "simulators", "cost_models"),
    [
        (U55, "int8 a16w8 a8w4", "tosa", "vela operations"),
        ("arm:cortex-m55", "int8", "reference-kernels qemu", "operations"),
        (HTP, "int8 a16w8 a16w8e8 a16w4 a8w4 w8 fp16", "emulator", "ddr operations"),
        ("xnnpack", "int8 dynamic-w8 dynamic-w4 embedding", "runtime", "time operations"),
    ],
)
def test_a_chip_lists_only_what_it_has(target, presets, simulators, cost_models):
    found = listed(target)
    assert set(found["preset"]) == set(presets.split())
    assert list(found["simulator"]) == simulators.split()
    assert list(found["cost_model"]) == cost_models.split()
    assert found["reader"] == dict.fromkeys(
        "photographs tensors recordings text".split(), "et-passkit"
    )
    assert (
        list(found["metric"])
        == "top1 top5 sqnr cosine agreement perplexity token_agreement".split()
    )
    assert found["loader"] == dict.fromkeys(["hf", "timm"], "et-passkit")


@pytest.mark.main_version
@pytest.mark.parametrize("quantizer", ["a16w8", "auto"])
def test_a_cortex_m_has_no_wide_preset(quantizer):
    assert quantizer not in CliRunner().invoke(app, ["presets", "arm:cortex-m55"]).stdout
    with pytest.raises(PasskitError, match=f"no preset '{quantizer}'.*int8"):
        lower_on_example(*SMALL.build(), "arm:cortex-m55", quantizer=quantizer, min_sqnr_db=20)


def test_the_hook_sees_the_chip(install):
    install("acme", GIVES.format(f"*[{BOARD}] * (context.chip == 'ethos-u55-128')"))
    assert listed(U55)["simulator"] == {"tosa": "et-passkit-arm", "board": "et-passkit-acme"}
    assert "board" not in listed("arm:ethos-u85-256")["simulator"]


def test_a_conflict_names_both_providers(install):
    for name in ("acme", "bolt"):
        install(name, GIVES.format(BOARD))
    with pytest.raises(PasskitError, match=r"'board'.*et-passkit-acme and by et-passkit-bolt"):
        et_passkit.plan(U55)
    assert et_passkit.plan("xnnpack").steps


@pytest.mark.parametrize(
    ("choice", "meant"),
    [
        ({"simulator": "runtim"}, "runtime"),
        ({"cost_model": "operation"}, "operations"),
        ({"metrics": ["cosin"]}, "cosine"),
        ({"quantizer": "int8", "calibration": __file__, "reader": "tensor"}, "tensors"),
    ],
)
def test_a_misspelt_part_gets_the_nearest_name(choice, meant):
    with pytest.raises(PasskitError, match=f"Did you mean '{meant}'"):
        et_passkit.lower(*SMALL.build(), "xnnpack", **choice)


def test_a_part_that_cannot_be_made_names_its_distribution(install):
    install("acme", GIVES.format("Part('metric', 'wer', 'no_module:Wer', targets=['xnnpack'])"))
    with pytest.raises(PasskitError, match=r"no_module.*repair et-passkit-acme"):
        et_passkit.lower(*SMALL.build(), "xnnpack", metrics=["WER"])


def test_an_unknown_kind_is_refused():
    with pytest.raises(PasskitError, match="Did you mean 'cost_model'"):
        Part("cost-model", "mine", "acme:Mine")
