import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.runtime import Runtime
from PIL import Image

from et_passkit import PasskitError, Report
from et_passkit.cli.models import check_model, load_model
from et_passkit.cli.scaffold import new_plugin
from et_passkit.testing import CORPUS
from support import SMALL, WRONG_PLUGIN, export, install_into, operators, run_forked, with_path

pytestmark = pytest.mark.end_to_end
COMMAND = Path(sys.executable).with_name("et-passkit")
MODEL_SOURCE = """
import torch
def build():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.ReLU())
    return model, (torch.randn(1, 3, 32, 32),)
class Drowned(torch.nn.Module):
    def forward(self, x):
        return torch.sigmoid(x * 4 + 4000 - 4000) - 0.5
def drowned():
    return Drowned(), (torch.randn(1, 64),)
def alone():
    return torch.nn.ReLU()
"""


def run(*arguments, cwd=None, sites=(), succeeds=True):
    command = [COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=with_path(*sites))
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mes modèles")
    torch.export.save(export(SMALL), folder / "model.pt2")
    (folder / "Petit modèle.PT2").write_bytes((folder / "model.pt2").read_bytes())
    (folder / "cut.pt2").write_bytes((folder / "model.pt2").read_bytes()[:2000])
    torch.save(SMALL.build()[0].state_dict(), folder / "weights.pt2")
    (folder / "nets.py").write_text(MODEL_SOURCE)
    return folder


def test_plugins_lists_failures_with_their_cause(install):
    site = install("acme", "import missing_sdk  # [bold]")
    listed = {
        plugin["name"]: plugin
        for plugin in json.loads(run("plugins", "--json", sites=[site]).stdout)
    }
    assert (listed["arm"]["toolchain"], listed["samsung"]["toolchain"]) == ("present", "missing")
    assert "missing_sdk" in listed["acme"]["error"]
    assert "missing_sdk" in run("plugins", sites=[site]).stdout


def test_plan_shows_owner_summary_and_position(offer):
    site = offer(
        "acme",
        post_quant_passes="PassSpec('acme.a', 'x:y', summary='[red]kept[/]', after='x.y')",
    )
    (row,) = (
        line for line in run("plan", "ACME", sites=[site]).stdout.splitlines() if "kept" in line
    )
    assert (
        row.split()
        == "post_quant acme.a et-passkit-acme [red]kept[/] after x.y (absent, ignored)".split()
    )
    listed = json.loads(
        run(
            "plan", "acme", "--json", "--disable", "acme.a, core.remove_redundant_ops", sites=[site]
        ).stdout
    )
    assert [step["name"] for step in listed["passes"]] == ["core.functionalize_views"]


def test_listings_import_no_torch():
    script = (
        "import sys\nfrom et_passkit.cli import app\n"
        "for command in (['--help'], ['plugins'], ['plan', 'arm']):\n"
        "    app(command, standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_lower_writes_a_program_that_runs_and_a_report(files, tmp_path):
    output, report = tmp_path / "sortie é.pte", tmp_path / "report.JSON"
    torch.save(SMALL.build()[1][0], data := tmp_path / "data.pt")
    done = run(
        "lower",
        files / "Petit modèle.PT2",
        "-t",
        "xnnpack",
        "-o",
        output,
        "--report",
        report,
        "--int8",
        "--calibration",
        data,
    )
    assert done.stderr == ""
    assert "rewrites, verified" in done.stdout
    assert Report.from_json(report.read_text()).cost.delegates > 0
    model, inputs = SMALL.build()
    (actual,) = Runtime.get().load_program(output).load_method("forward").execute(inputs)
    torch.testing.assert_close(actual, model(*inputs), rtol=0, atol=0.02 * actual.max().item())


@pytest.mark.main_version
def test_lower_tunes_for_ethos_u_and_keeps_the_toolchain_quiet(files, tmp_path):
    np.save(data := tmp_path / "data.npy", np.random.default_rng(0).normal(size=(3, 3, 32, 32)))
    options = ("--calibration", data, "--tune", "--report", tmp_path / "report.html")
    done = run(
        "lower",
        "nets:build",
        "-t",
        "arm:ethos-u55-128",
        "-o",
        tmp_path / "out.pte",
        *options,
        cwd=files,
    )
    assert done.stderr.startswith("Trying stock")
    assert all(
        re.fullmatch(r"(Trying|Running) .*: \d+ of \d+", s) for s in done.stderr.splitlines()
    )
    assert "Network summary" not in done.stdout
    assert "of stock's cycles" in done.stdout
    assert 'id="chart"' in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.pt2 -t xnnpack -o out.pte", "does not exist"),
        ("cut.pt2 -t xnnpack -o out.pte", "truncated"),
        (
            "weights.pt2 -t xnnpack -o out.pte",
            "is a checkpoint, not an exported program. Write one with torch.export",
        ),
        ("model.pt2 -t arm:ethos-u99 -o out.pte", "Its chips are"),
        ("model.pt2 -t samsung -o out.pte", "Cannot lower for samsung"),
        ("model.pt2 -t xnnpack -o model.pt2", "would be overwritten"),
        ("model.pt2 -t xnnpack -o nowhere/out.pte", "no folder nowhere"),
        ("model.pt2 -t xnnpack -o out.pte --calibration none.npy", "is no file"),
    ],
)
def test_bad_input_gets_one_message(files, arguments, message):
    (line,) = run("lower", *arguments.split(), cwd=files, succeeds=False).stderr.splitlines()
    assert message in line
    assert not (files / "out.pte").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nets.py:build -o ./nets.py", "would be overwritten"),
        ("nets.py:build -o out.pte --report soft", "would be overwritten"),
        ("nets.py:build -o hard", "would be overwritten"),
        ("nets.py:build -o out.pte --report ./out.pte", "would be overwritten"),
        ("nets:build -o nets.py", "would be overwritten"),
        ("loads.py:build -o weights.pt", "would be overwritten"),
        ("nets.py:build -o pipe", "a pipe or a device"),
        ("nets.py:build -o out.pte --report to_pipe", "a pipe or a device"),
    ],
)
def test_no_output_replaces_an_input_or_a_special_file(tmp_path, arguments, message):
    (source := tmp_path / "nets.py").write_text(MODEL_SOURCE)
    (tmp_path / "loads.py").write_text(f"{MODEL_SOURCE}torch.load('weights.pt')")
    torch.save(torch.ones(1), tmp_path / "weights.pt")
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "to_pipe").symlink_to("pipe")
    done = run_forked("lower", *arguments.split(), "-t", "xnnpack", cwd=tmp_path, succeeds=False)
    assert message in done.stderr
    assert source.read_text() == (tmp_path / "hard").read_text() == MODEL_SOURCE
    assert torch.load(tmp_path / "weights.pt") == 1
    assert (tmp_path / "pipe").is_fifo()


def test_models_from_functions(files, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    check_model(address := f"{files / 'nets.py'}:build")
    source, _ = load_model(address)
    assert operators(torch.export.export(source.model, source.inputs)) == ["convolution", "relu"]
    for tail, message in (
        ("nets.py:alone", r"\(model, example_inputs\)"),
        ("nets.py:biuld", "no function"),
        ("none.py:build", "cannot be imported"),
    ):
        with pytest.raises(PasskitError, match=message):
            load_model(f"{files}/{tail}")


def test_a_failing_pass_keeps_the_old_output_and_leaves_a_reproducer(files, install, tmp_path):
    sites = [install("acme", WRONG_PLUGIN)]
    (output := tmp_path / "out.pte").write_text("old")
    arguments = (
        "lower",
        files / "model.pt2",
        "-t",
        "acme",
        "-o",
        output,
        "--reproducers",
        tmp_path,
    )
    assert "acme.relu_to_tanh" in run_forked(*arguments, sites=sites, succeeds=False).stderr
    assert output.read_text() == "old"
    done = run_forked(
        "replay", tmp_path / "acme.relu_to_tanh-1", "--shrink", sites=sites, succeeds=False
    )
    assert done.stdout.endswith("with these nodes: relu\n")
    assert "changed the program's meaning" in done.stderr


def test_ctrl_c_leaves_files_as_they_were(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\ndef build():\n    open('started', 'w').close()\n    time.sleep(600)"
    )
    (output := tmp_path / "out.pte").write_text("old")
    command = [COMMAND, "lower", "slow:build", "-t", "xnnpack", "-o", output]

    def interruptible():  # A background job ignores the signal, and children inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible
    ) as process:
        while not (tmp_path / "started").exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert output.read_text() == "old"


@pytest.mark.parametrize(("flags", "shipped"), [([], 0), (["--backend"], 4)])
def test_a_new_plugin_installs_and_passes_untouched(tmp_path, flags, shipped):
    run("new-plugin", "Café NPU", *flags, cwd=tmp_path)
    install_into(site := tmp_path / "site", project := tmp_path / "et-passkit-cafe-npu")
    done, total = run("check", "cafe-npu", "--graphs", 2, sites=[site]), len(CORPUS) + 2 + shipped
    assert "ok     meaning kept" in done.stdout
    assert ("ok     models ship" in done.stdout) == bool(shipped)
    assert done.stderr.splitlines()[-1] == f"Checking cafe-npu: {total} of {total}"
    tests = [sys.executable, "-m", "pytest", "-q", "-k", "not conformance"]
    subprocess.run(tests, cwd=project, env=with_path(site), check=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../up", "cannot name a plugin"),
        ("ARM", "belongs to et-passkit-arm"),
        ("mine", "exists already"),
    ],
)
def test_a_new_plugin_overwrites_nothing(tmp_path, name, message):
    (tmp_path / "et-passkit-mine").mkdir()
    with pytest.raises(PasskitError, match=message):
        new_plugin(name, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["et-passkit-mine"]


def test_lower_validates_and_fails_below_the_minimum(files, tmp_path):
    np.save(data := tmp_path / "Données de test.npy", np.random.randn(3, 3, 32, 32))
    pte, report = tmp_path / "out.pte", tmp_path / "out.json"
    command = ("lower", "nets.py:build", "-t", "xnnpack", "--calibration", data, "-o", pte)
    command += ("--validation", data, "--report", report)
    shown = run_forked(*command, "--min-sqnr", 20, "--compare", "--audit", cwd=files).stdout
    stored, written = Report.from_json(report.read_text()), pte.read_bytes()
    assert stored.accuracy.batches == 3 and any(record.is_audited for record in stored.passes)
    for label, cost in (("ours:  ", stored.cost), ("stock: ", stored.stock_cost)):
        assert f"{label}{cost}" in shown and str(cost).endswith(" dB")
    refused = run_forked(*command, "--min-sqnr", 90, cwd=files, succeeds=False).stderr
    assert "below the 90 dB" in refused and pte.read_bytes() == written
    assert "overwritten" in run_forked(*command, "-o", data, cwd=files, succeeds=False).stderr


def test_a_wrong_result_is_compared_and_written_only_without_validation(files, tmp_path):
    np.save(data := tmp_path / "data.npy", np.random.default_rng(0).normal(size=(8, 64)))
    pte, header, report = (tmp_path / f"out.{kind}" for kind in ("pte", "h", "json"))
    command = ("lower", "nets.py:drowned", "-t", "xnnpack", "--calibration", data, "-o", pte)
    command += ("--header", header, "--report", report)
    done = run_forked(*command, "--compare", cwd=files)
    stored = Report.from_json(report.read_text())
    assert stored.accuracy.is_ruined and "mostly noise" in done.stderr
    assert f"ours:  {stored.cost}" in done.stdout and f"stock: {stored.stock_cost}" in done.stdout
    assert f"Did not write {pte}" in done.stdout
    assert "mostly noise" in run_forked(*command, cwd=files, succeeds=False).stderr
    limited = run_forked(*command, "--compare", "--min-sqnr", 20, cwd=files, succeeds=False)
    assert "below the 20 dB" in limited.stderr and not pte.exists() and not header.exists()
    assert "not measured" in run_forked(*command, "--no-validation", cwd=files).stdout
    assert pte.exists()


def test_presets_are_listed_with_the_passes_that_they_add():
    listed = {row["name"]: row for row in json.loads(run("presets", "Arm", "--json").stdout)}
    assert list(listed) == ["int8", "a16w8", "a8w4", "float", "auto"]
    assert "arm.wide_layer_norm" in listed["a16w8"]["passes"]
    assert "fp16" in run("presets", "qualcomm:sm8650").stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quantizer", "int4"], "one of int8, dynamic-w8"),
        (["--quantizer", "auto"], "--min-sqnr 20"),
        (["--int8", "--quantizer", "dynamic-w8"], "disagree"),
        (["--no-validation", "--min-sqnr", "20"], "--no-validation measures nothing"),
        (["--override", "conv"], "not MODULE=PRESET"),
        (["--override", "conv=half"], "no preset 'half'"),
    ],
)
def test_a_wrong_quantizer_is_refused_at_once(flags, message, files, tmp_path):
    command = ("lower", files / "model.pt2", "-t", "xnnpack", "-o", tmp_path / "out.pte", *flags)
    assert message in run(*command, succeeds=False).stderr


def test_auto_with_an_override(files, tmp_path):
    np.save(tmp_path / "data.npy", np.random.default_rng(0).normal(size=(16, 3, 8, 8)))
    done = run_forked(
        *("lower", files / "model.pt2", "-t", "xnnpack", "-o", "out.pte", "--report", "out.json"),
        *("--quantizer", "AUTO", "--min-sqnr", 20, "--calibration", "data.npy", "--compare"),
        *("--override", "conv2d = Float"),
        cwd=tmp_path,
    )
    report = Report.from_json((tmp_path / "out.json").read_text())
    first = report.quantization.choices[0]
    assert (report.quantization.quantizer, first.module, first.preset) == ("auto", "conv", "float")
    assert "the override 'conv2d'" in done.stdout and report.stock_cost


def test_several_methods_with_a_header_a_bundle_and_a_saved_plan(tmp_path):
    (tmp_path / "codec.py").write_text(
        "import torch\n"
        "def build():\n"
        "    torch.manual_seed(0)\n"
        "    models = {'encode': torch.nn.Linear(8, 4), 'decode': torch.nn.Linear(4, 8)}\n"
        "    return models, {'encode': torch.ones(1, 8), 'decode': torch.ones(1, 4)}, {'rate': 8}\n"
    )
    np.save(tmp_path / "mon signal.npy", np.linspace(-4, 4, 64).reshape(8, 8))
    outputs = "-o a.pte --header codec.h --bundle a.bpte --save-plan plan.toml --report a.html"
    board = "-t arm:ethos-u55-128 -O memory_mode=sram_only --quantized-io --compare"
    np.save(tmp_path / "codes.npy", np.linspace(-4, 4, 32).reshape(8, 4))
    data = "--calibration", "encode=mon signal.npy", "--calibration", "decode=codes.npy"
    run_forked("lower", "codec.py:build", *outputs.split(), *board.split(), *data, cwd=tmp_path)
    assert "CODEC_ENCODE_INPUT0_SCALE 3.1" in (tmp_path / "codec.h").read_text()
    assert (tmp_path / "a.html").read_text().count(">Stock</th><th>Bound by") == 2
    assert (tmp_path / "a.pte").read_bytes() in (tmp_path / "a.bpte").read_bytes()
    again = (
        "lower",
        tmp_path / "codec.py:build",
        "--plan",
        tmp_path / "plan.toml",
        "-o",
        tmp_path / "b.pte",
    )
    run_forked(*again)
    assert (tmp_path / "a.pte").read_bytes() == (tmp_path / "b.pte").read_bytes()
    assert "decides --tune" in run_forked(*again, "--tune", succeeds=False).stderr


def test_options_lists_what_the_plugin_declares():
    listed = {
        option["name"]: option for option in json.loads(run("options", "arm", "--json").stdout)
    }
    assert (listed["config"]["kind"], listed["debug_mode"]["choices"]) == ("path", ["json", "tosa"])


COLOURS = """
import torch
class Colours(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Conv2d(3, 3, 1)
        torch.nn.init.dirac_(self.mix.weight), torch.nn.init.zeros_(self.mix.bias)
    def forward(self, image, before):
        return (now := self.mix(image).mean((2, 3))), now + before / 2
def build():
    return Colours(), (torch.zeros(1, 3, 8, 8), torch.zeros(1, 3))
def alone():
    return torch.nn.Sequential(Colours().mix, torch.nn.AvgPool2d(8)), (torch.zeros(1, 3, 8, 8),)
"""


def test_a_limit_on_class_folders_gates_a_camera_build(tmp_path):
    (tmp_path / "colours.py").write_text(COLOURS)
    for name, colour in zip("012", ("red", "lime", "red"), strict=True):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(tmp_path / "photos" / name / "a.png")
    command = "lower colours.py:alone -t xnnpack -o m.pte --header m.h --camera --mean 0.5".split()
    command += "--calibration photos --validation photos --limit".split()
    refused = run_forked(*command, "top1=70%", cwd=tmp_path, succeeds=False)
    assert "top1 is 66.7% on 3 samples" in refused.stderr and not (tmp_path / "m.pte").exists()
    assert "95% interval" in run_forked(*command, "Top1=float-1%", cwd=tmp_path).stdout
    assert "#define M_INPUT0_TYPE uint8_t" in (tmp_path / "m.h").read_text()


def test_feedback_is_given_by_positions(tmp_path):
    (tmp_path / "colours.py").write_text(COLOURS)
    command = "lower colours.py:build -t xnnpack -o m.pte --header m.h --feedback".split()
    assert "INPUT=OUTPUT" in run_forked(*command, "1", cwd=tmp_path, succeeds=False).stderr
    run_forked(*command, "1=1", cwd=tmp_path)
    assert "#define M_INPUT1_FED_BY_OUTPUT 1" in (tmp_path / "m.h").read_text()
