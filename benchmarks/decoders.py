"""Parts of SmolLM2: a step on XNNPACK, layers on the NPUs' simulators, and the time by depth.

TEXT is as for ``generation.py``. ``whisper`` transcribes the RECORDINGS of ``qat.py``.
"""

from __future__ import annotations

import os
import re
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

import et_passkit
from benchmarks.decoder_models import SMOLLM, Fused, Plain, smollm
from benchmarks.generation import on_one_thread
from benchmarks.timing import run_parts
from et_passkit.accuracy.runtime import loaded_program
from et_passkit.builtin.xnnpack import llm_kernels  # noqa: F401  Defines what Fused calls.
from et_passkit.cli.terminal import silenced
from et_passkit.hub import speech
from et_passkit.reporting.tables import format_table

_DIGITS = "zero one two three four five six seven eight nine".split()


def _milliseconds(method: Any, inputs: list[Any]) -> float:
    return 10 * min(timeit.repeat(lambda: method.execute(inputs), number=100, repeat=5))


def step() -> None:
    """Two layers in dynamic-w8, with a context of 1,024. Fused by hand, they get no pass."""
    from executorch.extension.pybindings import portable_lib

    model, tokens, rows = smollm(slice(2)), Dim("tokens", min=1, max=1024), []
    any_length = {"dynamic_shapes": ({1: tokens}, {0: tokens})}
    ways: Any = {
        "no passes": (Plain, 1, {"only": []}),
        "by hand": (Fused, 1, {"only": []}),
        "ours": (Plain, 1, {}),
        "by hand, any length": (Fused, 4, {"only": [], **any_length}),
        "ours, any length": (Plain, 4, any_length),
    }
    programs: dict[str, Any] = {}
    for name, (kind, count, options) in ways.items():
        inputs = torch.randn(1, count, model.config.hidden_size), torch.arange(count)
        with silenced():
            edge = et_passkit.lower(
                kind(model, 1024, ends=False), inputs, "xnnpack", quantizer="dynamic-w8", **options
            )
            programs[name] = edge.report.cost, edge.to_executorch().buffer
    portable_lib._unsafe_reset_threadpool(1)  # noqa: SLF001
    for name, (cost, pte) in programs.items():
        method, x = (
            (program := loaded_program(pte)).load_method("forward"),
            inputs[0][:, :1].clone(),
        )
        times = (_milliseconds(method, [x, torch.tensor([k])]) for k in (44, 900))
        rows.append(
            (name, str(cost.delegates), str(cost.cpu_operators), *(f"{t:.2f}" for t in times))
        )
        del program
    print(format_table(("", "delegates", "CPU operators", "ms at 44", "ms at 900"), rows))


@torch.no_grad()
def _on_npu(target: str, first: int, preset: str = "a16w8") -> None:
    """Four layers, one token at a time. Six texts calibrate, and one is held out."""
    from transformers import AutoTokenizer

    context, text = 32, Path(os.environ["TEXT"]).read_text()[:20_000]
    ids = AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids[0]
    texts = torch.stack([ids[start : start + context] for start in range(2000, 0, -300)[::-1]])
    hidden = smollm().model(texts, output_hidden_states=True).hidden_states[first]
    calls = [
        (x[None, k : k + 1].clone(), torch.tensor([k])) for x in hidden for k in range(context)
    ]
    data: Any = {
        "calibration": calls[:-context],
        "validation": calls[-context:],
        "min_sqnr_db": -100,
    }
    model = Plain(smollm(slice(first, first + 4)), context, ends=False)
    with silenced():
        edge = et_passkit.lower(model, calls[1], target, quantizer=preset, progress=False, **data)
    print(f"{target}, layers {first} to {first + 3} in {preset}: {edge.report.cost}", flush=True)


def u85() -> None:
    _on_npu("arm:ethos-u85-256", 0)


def htp() -> None:
    _on_npu("qualcomm:sm8650", 0)


def htp_deep() -> None:
    for preset in ("a16w8", "w8"):
        _on_npu("qualcomm:sm8650", 10, preset)


def depth() -> None:
    """The whole lowering in dynamic-w8, verified, with the real vocabulary."""
    for layers in (2, 8, 16, 30):
        with tempfile.TemporaryDirectory() as folder, silenced():
            smollm(slice(layers)).save_pretrained(folder)
            started, options = time.perf_counter(), {"context": 256}
            et_passkit.lower(
                f"hf:{folder}", None, "xnnpack", quantizer="dynamic-w8", model_options=options
            ).to_executorch()
        print(f"{layers} layers: {time.perf_counter() - started:.0f} s", flush=True)


@torch.no_grad()
def whisper() -> None:
    """whisper-tiny in dynamic-w8 beside the float model, on 30 spoken digits."""
    from transformers import AutoTokenizer, WhisperForConditionalGeneration

    name = "openai/whisper-tiny"
    model, tokenizer = (
        WhisperForConditionalGeneration.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    with tempfile.TemporaryDirectory() as folder, silenced():
        edge = et_passkit.lower(f"hf:{name}", None, "xnnpack", quantizer="dynamic-w8")
        (file := Path(folder, "whisper.pte")).write_bytes(edge.to_executorch().buffer)
        generator, size = on_one_thread(file), file.stat().st_size
    prompt, rows = speech.prompt_for(generator, tokenizer, "en"), []
    for recording in sorted(Path(os.environ["RECORDINGS"]).glob("*_0.wav"))[::2]:
        (features,) = speech.spectrograms(recording, generator.spectrogram_shape)
        started = time.perf_counter()
        generator.hear(features)
        seconds, ours = time.perf_counter() - started, list(generator.tokens(prompt, 8))
        with silenced():
            floats = model.generate(features, language="en", task="transcribe", max_new_tokens=8)
        texts = (tokenizer.decode(own, skip_special_tokens=True) for own in (ours, floats[0]))
        words = [re.sub(r"\W", "", text).lower() for text in texts]
        right = recording.name[0], _DIGITS[int(recording.name[0])]
        pace = generator.pace.steps / generator.pace.step_seconds
        rows.append((words[0] == words[1], *(word in right for word in words), seconds, pace))
    same, right, float_right, seconds, pace = zip(*rows, strict=True)
    print(f"{size / 1e6:.0f} MB; {edge.report.cost}")
    print(f"The encoder takes {min(seconds):.2f} s, then {max(pace):.0f} tokens a second")
    print(f"Of {len(rows)}, {sum(same)} are as in float")
    print(f"Right: {sum(right)}, and in float {sum(float_right)}")


if __name__ == "__main__":
    run_parts(step, depth, u85, htp, htp_deep, whisper)
