"""Pretrained models, real inputs for them, and each one's task.

The weights are downloaded from huggingface.co. Two environment variables name the data:

IMAGES       One ImageNet photograph for each class, from EliSchwartz/imagenet-sample-images
RECORDINGS   The Free Spoken Digit Dataset, from Jakobovski/free-spoken-digit-dataset

Both are repositories on GitHub. The sentences are those of Python's own manual.
"""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import timm
import torch
import transformers
from scipy import signal
from scipy.io import wavfile
from torch import Tensor
from torchvision import io
from torchvision.transforms import v2

Batches = list[tuple[Tensor, ...]]
CALIBRATION, VALIDATION = 32, 16
_TOKENS, _SECONDS = 32, 3


@dataclass(frozen=True)
class Task:
    """``score(expected, actual)`` takes the outputs for ``tests``, which no search sees."""

    model: torch.nn.Module
    inputs: Batches
    metric: str
    score: Callable[[Sequence[Tensor], Sequence[Tensor]], float]

    @property
    def calibration(self) -> Batches:
        return self.inputs[:CALIBRATION]

    @property
    def validation(self) -> Batches:
        return self.inputs[CALIBRATION : CALIBRATION + VALIDATION]

    @property
    def tests(self) -> Batches:
        return self.inputs[CALIBRATION + VALIDATION :]


class Encoder(torch.nn.Module):
    """The last hidden state, with zeros for padding."""

    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return self.encoder(x).last_hidden_state
        return self.encoder(x, attention_mask=mask).last_hidden_state * mask[..., None].float()


def _chosen(items: Sequence[Any], tests: int) -> list[Any]:
    return random.Random(0).sample(items, CALIBRATION + VALIDATION + tests)


def _files(variable: str, pattern: str) -> list[Path]:
    if not (files := sorted(Path(os.environ.get(variable, "")).glob(pattern))):
        raise SystemExit(f"Set {variable} to a folder of {pattern} files.\n\n{__doc__}")
    return files


def photographs(size: int, tests: int) -> tuple[Batches, list[int]]:
    """With their classes, in whose order the files sort."""
    prepare = v2.Compose(
        [
            v2.Resize(round(size / 0.95), v2.InterpolationMode.BICUBIC),
            v2.CenterCrop(size),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        ]
    )
    classes, files = zip(*_chosen(list(enumerate(_files("IMAGES", "*.JPEG"))), tests), strict=True)
    images = (prepare(io.decode_image(file, io.ImageReadMode.RGB)) for file in files)
    return [(image[None].contiguous(),) for image in images], list(classes)


def _similarity_agreement(pool: Callable[[Tensor], Tensor], *runs: Sequence[Tensor]) -> float:
    """The correlation of two runs' cosine similarities, over all pairs of inputs."""
    embeddings = (torch.nn.functional.normalize(torch.cat(list(map(pool, run)))) for run in runs)
    rows, columns = torch.triu_indices(len(runs[0]), len(runs[0]), 1)
    return float(torch.stack([(e @ e.T)[rows, columns] for e in embeddings]).corrcoef()[0, 1])


def resnet18() -> Task:
    images, classes = photographs(224, 250)

    def top1(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
        right = torch.cat(list(actual)).argmax(1) == torch.tensor(classes[-len(actual) :])
        return float(right.float().mean())

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    return Task(model, images, "top-1", top1)


def minilm(layers: int) -> Task:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(
        name, num_hidden_layers=layers, add_pooling_layer=False
    )
    sentences = {" ".join(part.split()) for text in topics.values() for part in text.split(". ")}
    prose = [s for s in sentences if 40 < len(s) < 160 and s.replace(" ", "").isalpha()]
    if len(prose) < CALIBRATION + VALIDATION + 24:
        raise SystemExit("This Python's manual has too few plain sentences. Use Python 3.11.7.")
    tokenize = partial(
        transformers.AutoTokenizer.from_pretrained(name),
        **{"padding": "max_length", "truncation": True, "max_length": _TOKENS},
    )
    rows = (tokenize(sentence, return_tensors="pt") for sentence in _chosen(sorted(prose), 24))
    inputs: Batches = [(row["input_ids"], row["attention_mask"]) for row in rows]
    score = partial(_similarity_agreement, lambda hidden: hidden.sum(1))
    return Task(Encoder(model).eval(), inputs, "similarities", score)


def dinov2(layers: int) -> Task:
    model = transformers.AutoModel.from_pretrained(
        "facebook/dinov2-small", num_hidden_layers=layers, out_features=None, out_indices=None
    )
    score = partial(_similarity_agreement, lambda hidden: hidden.mean(1))
    return Task(Encoder(model).eval(), photographs(112, 16)[0], "similarities", score)


def whisper() -> Task:
    """All four layers of the encoder, on three seconds of speech where it was made for thirty."""
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    processor = transformers.WhisperProcessor.from_pretrained(name)
    encoder, rate = model.model.encoder, processor.feature_extractor.sampling_rate
    positions = encoder.config.max_source_positions = encoder.max_source_positions * _SECONDS // 30
    table = encoder.embed_positions.weight[:positions]
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(table.clone())

    def features(files: Sequence[Path]) -> Tensor:
        recorded = (wavfile.read(file) for file in files)
        parts = (signal.resample_poly(sound / 2**15, rate, own) for own, sound in recorded)
        speech = np.concatenate([np.pad(part, (0, rate // 5)) for part in parts])
        options = {"sampling_rate": rate, "max_length": _SECONDS * rate, "return_tensors": "pt"}
        return processor.feature_extractor(speech, **options).input_features

    def same_tokens(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
        """How often the float decoder picks the same next token, along the float transcript."""
        start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        tokens = torch.tensor([processor.tokenizer.convert_tokens_to_ids(start)] * len(actual))
        runs, agreed = [torch.cat(list(run)) for run in (expected, actual)], []
        for _ in range(8):
            theirs, ours = (
                model(encoder_outputs=(run,), decoder_input_ids=tokens).logits[:, -1].argmax(1)
                for run in runs
            )
            agreed.append(theirs == ours)
            tokens = torch.cat([tokens, theirs[:, None]], 1)
        return float(torch.cat(agreed).float().mean())

    files = _files("RECORDINGS", "*.wav")
    digits = _chosen([files[k :: len(files) // 4 + 37] for k in range(len(files) // 5)], 16)
    inputs: Batches = [(features(four),) for four in digits]
    return Task(Encoder(encoder).eval(), inputs, "same tokens", same_tokens)


TASKS: dict[str, Callable[[], Task]] = {
    "resnet18": resnet18,
    "minilm-2": partial(minilm, 2),
    "dinov2-2": partial(dinov2, 2),
    "minilm-6": partial(minilm, 6),
    "whisper-4": whisper,
    "dinov2-12": partial(dinov2, 12),
}
