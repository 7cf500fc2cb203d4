"""The tutorial, as it is written. It downloads resnet18's weights."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib import cbook
from PIL import Image

from support import ROOT


def blocks(language):
    page = (ROOT / "docs/tutorial.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


@pytest.mark.main_version
def test_the_tutorial_ends_with_a_pte_a_header_and_a_report(tmp_path):
    (tmp_path / "classifier.py").write_text(*blocks("python"))
    photograph = Image.open(cbook.get_sample_data("grace_hopper.jpg"))
    for folder, lefts in {"calibration": (0, 40, 80, 120), "validation": (20, 60)}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "notes.txt").touch()
        for left in lefts:
            photograph.crop((left, left, 500, 600)).save(tmp_path / folder / f"IMG {left}.JPG")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    how = {"shell": True, "cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
    first, _ = (subprocess.check_output(command, **how) for command in blocks("sh"))

    assert "4 photographs in calibration" in first and "notes.txt" in first
    assert "link EthosUBackend\n" in first
    assert (tmp_path / "classifier.pte").read_bytes() == (tmp_path / "again.pte").read_bytes()
    page = (tmp_path / "classifier.html").read_text()
    assert "Where the cycles go" in page and 'id="accuracy"' in page
    if shutil.which("cc"):
        (tmp_path / "use.c").write_text(*blocks("c"))
        subprocess.check_call(["cc", "-Wall", "-Werror", "-c", "use.c"], cwd=tmp_path)
