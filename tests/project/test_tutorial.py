"""The tutorials, as they are written. The first downloads resnet18's weights."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib import cbook
from PIL import Image

from support import ROOT, code_blocks, decoder_of_letters, save_tokenizer


def shell(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    how = {"shell": True, "cwd": folder, "env": os.environ | {"PATH": path}, "text": True}
    return subprocess.check_output(command, **how)


def blocks(language, name="tutorial"):
    return code_blocks(ROOT / f"docs/{name}.md", language)


@pytest.mark.main_version
def test_the_tutorial_ends_with_firmware_and_a_report(tmp_path):
    (tmp_path / "classifier.py").write_text(*blocks("python"))
    photograph = Image.open(cbook.get_sample_data("grace_hopper.jpg"))
    for folder, lefts in {"calibration": (0, 40, 80, 120), "validation": (20, 60)}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "notes.txt").touch()
        for left in lefts:
            photograph.crop((left, left, 500, 600)).save(tmp_path / folder / f"IMG {left}.JPG")
    first, _ = (shell(command, tmp_path) for command in blocks("sh"))

    assert "4 photographs in calibration" in first and "notes.txt" in first
    assert "link EthosUBackend\n" in first
    assert (tmp_path / "classifier.pte").read_bytes() == (tmp_path / "again.pte").read_bytes()
    page = (tmp_path / "classifier.html").read_text()
    assert "Where the cycles go" in page and 'id="accuracy"' in page
    if shutil.which("cc"):
        (tmp_path / "use.c").write_text(*blocks("c"))
        subprocess.check_call(["cc", "-Wall", "-Werror", "-Ifirmware", "-c", "use.c"], cwd=tmp_path)


@pytest.mark.main_version
def test_the_chat_model_gives_one_answer_in_both_runners(tmp_path):
    """A tiny model that writes only letters lies in a folder of the real one's name."""
    folder = tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct"
    decoder_of_letters(max_position_embeddings=256).save_pretrained(folder)
    save_tokenizer(folder, chat_template="Q: {{ messages[0].content }} A:")
    (tmp_path / "runner.py").write_text(*blocks("python", "chat"))

    _, answer = (shell(command, tmp_path) for command in blocks("sh", "chat"))
    assert len(answer.strip()) == 7
    assert shell("python runner.py", tmp_path).endswith(answer)
