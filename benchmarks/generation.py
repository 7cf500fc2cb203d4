"""Whole decoders on one thread: ours, ExecuTorch's own route, and llama.cpp.

TEXT names a text that no model was calibrated on, such as the test set of WikiText-2. Programs are
kept in the folder PROGRAMS, and only those that are missing are made. See ``decoder_peers.py``.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import time
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from benchmarks import decoder_peers as peers
from benchmarks.decoder_models import SMOLLM
from et_passkit.reporting.tables import format_table

MODELS = {"smollm2": SMOLLM, "distilgpt2": "distilbert/distilgpt2"}
_CONTEXT, _WINDOWS, _PROMPT, _STEPS, _ROUNDS = 256, 12, 128, 64, 3
_TURNS = 5
_SCORED = _CONTEXT // 2 + 1  # The first token that counts, as in llama.cpp.


def lower(name: str, bits: int, file: Path) -> None:
    command = [Path(sys.executable).with_name("et-passkit"), "lower", f"hf:{name}", "-t", "xnnpack"]
    command += ["--quantizer", f"dynamic-w{bits}", "--context", str(_CONTEXT), "-o", file]
    timed: Any = ["/usr/bin/time", "-f", f"{file.name}: %e s, %M kB", *command]
    subprocess.run(timed, check=True, stdout=subprocess.DEVNULL)


def in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def on_one_thread(file: Path) -> Any:
    from executorch.extension.pybindings import portable_lib

    from et_passkit.hub.generating import Generator

    portable_lib._unsafe_reset_threadpool(1)  # noqa: SLF001
    return Generator(file)


def speeds(file: Path, tokens: list[int]) -> tuple[float, float, float]:
    """The best of a few rounds, and in MB by how much the process grew at its peak."""
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    import et_passkit.hub.generating  # noqa: F401

    before, generator, rounds = _megabytes("VmRSS"), on_one_thread(file), []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        generator.logits(tokens[:_PROMPT], 0)
        prompted = time.perf_counter()
        for position in range(_PROMPT, _PROMPT + _STEPS):
            generator.logits(tokens[position : position + 1], position)
        rounds.append((_PROMPT / (prompted - started), _STEPS / (time.perf_counter() - prompted)))
    prefill, decode = map(max, zip(*rounds, strict=True))
    return prefill, decode, _megabytes("VmHWM") - before


def speeds_in_turns(files: Collection[Path], tokens: list[int]) -> dict[Path, list[float]]:
    """Medians. The routes take turns, so that a change in the machine's load meets them all."""
    turns: dict[Path, list[tuple[float, float, float]]] = {file: [] for file in files}
    for file in _TURNS * list(files):
        if file.suffix == ".gguf":
            turns[file].append(peers.llama_cpp_speeds(file, _PROMPT, _STEPS))
        else:
            turns[file].append(in_new_process(speeds, file, tokens))
    return {file: list(map(median, zip(*own, strict=True))) for file, own in turns.items()}


def _megabytes(kind: str) -> float:
    return int(re.findall(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def stepped(file: Path, windows: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The perplexity of the second half of each window, and its likeliest tokens."""
    generator, rows = on_one_thread(file), []
    for window in windows.tolist():
        rows.append(generator.logits(window[:_SCORED], 0).clone())
        steps = range(_SCORED, _CONTEXT - 1)
        rows += [generator.logits(window[k : k + 1], k).clone() for k in steps]
    return _scored(torch.stack(rows), windows)


def _scored(logits: torch.Tensor, windows: torch.Tensor) -> tuple[float, torch.Tensor]:
    return float(cross_entropy(logits, windows[:, _SCORED:].flatten()).exp()), logits.argmax(1)


@torch.no_grad()
def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser()
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--bits", nargs="+", type=int, choices=(8, 4), default=[8, 4])
    parser.add_argument("--only-build", nargs="+", choices=("ours", "executorch", "llama.cpp"))
    args, folder, text = parser.parse_args(), Path(os.environ["PROGRAMS"]), Path(os.environ["TEXT"])
    for key, name in ((key, MODELS[key]) for key in args.models):
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        tokenizer, files = AutoTokenizer.from_pretrained(name), {}
        for bits in args.bits:
            own = (peers.export_llm, model) if key == "smollm2" else (peers.optimum, name)
            makers: Any = {
                "ours": (lower, name, bits),
                "executorch": (*own, bits, _CONTEXT),
                "llama.cpp": (peers.gguf_file, model, tokenizer, bits),
            }
            for route in args.only_build or makers:
                suffix, (make, *given) = "gguf" if route == "llama.cpp" else "pte", makers[route]
                files[bits, route] = file = folder.absolute() / f"{key}-{bits}-{route}.{suffix}"
                if not file.exists():
                    make(*given, file)
        if not args.only_build:
            ids = tokenizer(text.read_text()[: 16 * _CONTEXT * _WINDOWS], verbose=False).input_ids
            windows = torch.tensor(ids[: _CONTEXT * _WINDOWS]).view(-1, _CONTEXT)
            _compare(key, model, files, windows, text)


def _compare(key: str, model: Any, files: Any, windows: torch.Tensor, text: Path) -> None:
    logits = torch.cat([model(window[None]).logits[0, _SCORED - 1 : -1] for window in windows])
    (exact, likeliest), rows = _scored(logits, windows), []
    paces = speeds_in_turns(files.values(), windows[0].tolist())
    for (bits, route), file in files.items():
        if route == "llama.cpp":
            perplexity, agreement = peers.llama_cpp_perplexity(file, text, _CONTEXT, _WINDOWS), ""
        else:
            perplexity, chosen = in_new_process(stepped, file, windows)
            agreement = f"{(chosen == likeliest).float().mean():.1%}"
        figures = (f"{figure:,.0f}" for figure in (*paces[file], file.stat().st_size / 1e6))
        rows.append((str(bits), route, *figures, f"{perplexity:.2f}", agreement))
    heads = (
        "bits",
        "route",
        "prefill/s",
        "decode/s",
        "memory MB",
        "file MB",
        "perplexity",
        "agreement",
    )
    print(f"{key}: perplexity {exact:.2f} in float\n{format_table(heads, rows)}", flush=True)


if __name__ == "__main__":
    main()
