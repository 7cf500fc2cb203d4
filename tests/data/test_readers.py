"""Class folders, recordings, lines of text, and a model's own preprocessing."""

import math

import numpy as np
import pytest
import soundfile
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

import et_passkit
from et_passkit import PasskitError, load_photographs
from et_passkit.data.calls import as_call
from et_passkit.data.files import Files
from et_passkit.planning.catalog import catalog

IMAGE = torch.zeros(2, 3, 8, 8)
COLOURS = "red", "lime", "blue"


def read(path, *example, model=None, **options):
    """The batches' flat inputs, and their labels."""
    program = torch.export.export(model or nn.Identity(), example)
    files = Files(catalog("xnnpack").parts, options=options)
    calls, labels = files.read([path], program, as_call(example), "validation")
    return [call.args for call in calls], labels and torch.cat(list(labels.batches)).tolist()


def paint(folder, names):
    for name, colour in zip(names, COLOURS, strict=False):
        (folder / name).mkdir()
        Image.new("RGB", (8, 8), colour).save(folder / name / "a.png")
    return folder


class Colour(nn.Module):
    def forward(self, x):
        return x.mean((2, 3))


@pytest.mark.parametrize(
    ("names", "labels"),
    [(["b", "c", "a"], [0, 1, 2, -1]), (["10", "2", "007"], [7, 10, 2, -1])],
)
def test_folders_are_classes(tmp_path, names, labels):
    (paint(tmp_path, names) / "README.txt").write_text("Three colours")
    assert read(tmp_path, IMAGE)[1] == labels


def test_a_list_gives_the_classes_their_order(tmp_path):
    listing = (
        paint(tmp_path, ["rouge vif", "E\N{COMBINING ACUTE ACCENT}meraude", "n01"]) / "classes.txt"
    )
    listing.write_text(
        "Rouge\xa0vif \r\n\N{LATIN SMALL LETTER E WITH ACUTE}meraude\r\nn01 blue\r\n", "utf-8-sig"
    )
    options = {"validation": tmp_path, "reader_options": {"classes": listing}}
    edge = et_passkit.lower(Colour(), IMAGE, "xnnpack", limits={"top1": 1}, **options)
    assert edge.report.accuracy.scores[0].samples == 3
    listing.write_text("rouge vif\nemeraude\nn01")
    with pytest.raises(PasskitError, match="Did you mean 'emeraude'"):
        et_passkit.lower(Colour(), IMAGE, "xnnpack", **options)


def test_some_of_the_classes_cannot_be_numbered_by_their_order(tmp_path):
    given = Colour(), IMAGE, "xnnpack"
    edge = et_passkit.lower(*given, validation=paint(tmp_path, ["monday", "tuesday"]))
    assert [score.name for score in edge.report.accuracy.scores] == ["agreement"]
    with pytest.raises(PasskitError, match="2 class folders, and the model 3 classes"):
        et_passkit.lower(*given, validation=tmp_path, metrics=["top1"])


def noise(folder):
    pixels = np.random.default_rng(0).integers(256, size=(300, 410, 3), dtype=np.uint8)
    (image := Image.fromarray(pixels)).save(folder / "a.png")
    return image


def test_photographs_follow_timm(tmp_path):
    name = "efficientnet_lite0.ra_in1k"
    config = timm.data.resolve_model_data_config(timm.create_model(name))
    expected = timm.data.create_transform(**config)(noise(tmp_path))[None]
    (call,) = load_photographs(tmp_path, expected, preprocessing=f" TIMM: {name}")
    torch.testing.assert_close(call.args[0], expected)


def test_photographs_follow_torchvision(tmp_path):
    expected = torchvision.models.EfficientNet_B0_Weights.DEFAULT.transforms()(noise(tmp_path))[
        None
    ]
    named = "torchvision:EfficientNet_B0_Weights.DEFAULT"
    torch.testing.assert_close(read(tmp_path, expected, preprocessing=named)[0][0][0], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocessing": "resnet18"}, "Write timm:NAME"),
        ({"preprocessing": "timm:resnet17"}, "timm has no classifier 'resnet17'"),
        ({"preprocessing": "torchvision:ResNet18"}, "torchvision has no classifier"),
        ({"preprocessing": "timm:resnet18", "mean": 0.5}, "Leave yours out"),
    ],
)
def test_unknown_preprocessing_is_refused(tmp_path, options, message):
    with pytest.raises(PasskitError, match=message):
        load_photographs(tmp_path, IMAGE, **options)


def tone(rate, seconds=0.25):
    return 0.5 * np.sin(2 * math.pi * 200 * np.arange(rate * seconds) / rate)


def test_a_recording_is_the_same_however_it_was_saved(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(8000), 8000)
    soundfile.write(tmp_path / "B été.FLAC", tone(44100), 44100, "PCM_24")
    soundfile.write(tmp_path / "c.WAV", np.stack([tone(16000)] * 2, 1), 16000, "FLOAT")
    with pytest.raises(PasskitError, match=r"8000 and 16000 and 44100 Hz.*sample_rate"):
        read(tmp_path, torch.zeros(1, 2000))
    batches, labels = read(tmp_path, torch.zeros(1, 1, 2000), sample_rate="8000")
    assert len(batches) == 3 and labels is None
    for (sound,) in batches:
        np.testing.assert_allclose(sound[0, 0, 20:-20], tone(8000)[20:-20], atol=0.002)


def test_a_recording_is_cut_into_windows_in_order(tmp_path):
    (tmp_path / "3").mkdir()
    soundfile.write(tmp_path / "3" / "a.wav", np.arange(1, 6, dtype=np.int16), 8000)
    batches, labels = read(tmp_path, torch.zeros(1, 2, dtype=torch.int16))
    assert [x.tolist() for (x,) in batches] == [[[1, 2]], [[3, 4]], [[5, 0]]] and labels == [3] * 3


def test_what_is_no_recording_or_takes_none_is_refused(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"RIFF")
    with pytest.raises(PasskitError, match=r"a\.wav.*Remove or repair"):
        read(tmp_path, torch.zeros(1, 100))
    with pytest.raises(PasskitError, match="no waveform"):
        read(tmp_path, torch.zeros(1, 40, 49))


class Tokens(nn.Module):
    def forward(self, attention_mask, ids):
        return ids * attention_mask


@pytest.fixture
def tokenizer(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = {word: k for k, word in enumerate(["?", "end", "one", "two", "été"])}
    (plain := Tokenizer(models.WordLevel(words, "?"))).pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=plain, eos_token="end").save_pretrained(tmp_path / "t")
    return tmp_path / "t"


def lines(file, **options):
    example = (torch.zeros(2, 3, dtype=dtype) for dtype in (torch.bool, torch.int32))
    return read(file, *example, model=Tokens(), **options)[0]


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")]
)
def test_each_line_is_a_sample(tmp_path, tokenizer, encoding, end):
    text = end.join(["one e\N{COMBINING ACUTE ACCENT}té", " ", "two two one one", ""])
    (file := tmp_path / "Lines.TXT").write_bytes(text.encode(encoding))
    ((mask, ids),) = lines(file, tokenizer=tokenizer)
    assert ids.tolist() == [[2, 4, 1], [3, 3, 2]] and mask.tolist() == [[1, 1, 0], [1, 1, 1]]


def test_text_that_cannot_be_read_is_refused(tmp_path, tokenizer):
    (file := tmp_path / "lines.txt").write_text("one")
    with pytest.raises(PasskitError, match="reader option tokenizer"):
        lines(file)
    with pytest.raises(PasskitError, match="Text suits token ids"):
        read(file, IMAGE, tokenizer=tokenizer)
    file.write_text("été", "utf-16")
    with pytest.raises(PasskitError, match="not UTF-8"):
        lines(file, tokenizer=tokenizer)
