"""The wheels, installed with no checkout in sight."""

import json
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import importlib_metadata
import pytest

from support import ROOT, uv

VENDORS = ("arm", "openvino", "qualcomm", "samsung")
# What planning and the command line need. Installing torch once more would only take time.
LIGHT = ("pluggy", "importlib-metadata", "packaging", "typer", "rich")


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    for project in (ROOT, *(ROOT / "plugins" / vendor for vendor in VENDORS)):
        uv(
            "build",
            "--wheel",
            "--no-build-isolation",
            "--python",
            sys.executable,
            "-o",
            folder,
            project,
        )
    return {wheel.name.partition("-")[0]: wheel for wheel in folder.glob("*.whl")}


class Environment:
    def __init__(self, folder, host):
        venv.create(folder)
        self.folder, self.python = folder, folder / "bin/python"
        self.pip("install", *(f"{name}=={importlib_metadata.version(name)}" for name in LIGHT))
        self.pip("install", "--no-deps", host)

    def pip(self, *arguments):
        uv("pip", *arguments, "--python", self.python)

    def plan(self, target):
        command = [self.folder / "bin/et-passkit", "plan", target, "--json"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder, env={})
        return (
            {step["name"] for step in json.loads(done.stdout)["passes"]}
            if done.stdout
            else done.stderr
        )


@pytest.fixture
def environment(tmp_path, wheels):
    return Environment(tmp_path / "venv", wheels["et_passkit"])


def test_each_wheel_is_typed_licensed_and_holds_one_package(wheels):
    assert sorted(wheels) == ["et_passkit", *(f"et_passkit_{vendor}" for vendor in VENDORS)]
    for package, wheel in wheels.items():
        files = zipfile.ZipFile(wheel).namelist()
        assert f"{package}/py.typed" in files
        assert any(name.endswith("licenses/LICENSE") for name in files)
        assert {name.split("/")[0] for name in files if "dist-info" not in name} == {package}


def test_installing_a_plugin_adds_its_passes_and_removing_it_takes_them_away(environment, wheels):
    for vendor in VENDORS:
        assert f"et-passkit-{vendor}" in environment.plan(vendor)
        environment.pip("install", "--no-deps", wheels[f"et_passkit_{vendor}"])
        assert {name.partition(".")[0] for name in environment.plan(vendor)} == {"core", vendor}
    environment.pip("uninstall", "et-passkit-arm")
    assert "There is no target 'arm'" in environment.plan("arm")
    assert "samsung.fuse_conv_activation" in environment.plan("samsung")


def test_a_plugin_installs_from_a_git_url(environment, tmp_path):
    repository = Path(tmp_path, "repository")
    shutil.copytree(ROOT / "plugins/arm", repository / "plugins/arm")
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add the plugin"]):
        subprocess.run([*git, *command], check=True)
    url = f"git+{repository.as_uri()}#subdirectory=plugins/arm"
    environment.pip("install", "--no-deps", url)
    assert "arm.sum_keepdim" in environment.plan("arm")
