"""The same decoders through ExecuTorch's own routes, and through llama.cpp.

OPTIMUM names a folder with optimum-executorch and the transformers that it asks for. LLAMA_CPP
names llama.cpp's programs' folder, and the package ``gguf`` writes its files.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

_AS_EXPORT_LLM = {
    **{f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"},
    **{
        f"mlp.{part}_proj": f"feed_forward.w{k}" for k, part in enumerate(("gate", "down", "up"), 1)
    },
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
}
# Its transformers does not import beside a newer package of kernels, which it can do without.
_OPTIMUM = """
import sys; sys.modules["kernels"] = None
from optimum.exporters.executorch import main_export
main_export({!r}, "text-generation", "xnnpack", {!r}, **{!r})
"""


def export_llm(model: Any, bits: int, context: int, file: Path) -> None:
    """With ExecuTorch's settings for XNNPACK, and the groups and the table that we have."""
    weights, config = {}, model.config
    for name, tensor in model.state_dict().items():
        for ours, theirs in _AS_EXPORT_LLM.items():
            name = name.replace(ours, theirs)
        weights[name] = tensor
    torch.save(weights, checkpoint := file.with_suffix(".pth"))
    sizes = {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "n_layers": config.num_hidden_layers,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": float(config.rope_parameters["rope_theta"]),
        "vocab_size": config.vocab_size,
        "use_hf_rope": True,
    }
    (params := file.with_suffix(".json")).write_text(json.dumps(sizes))
    rounding = "qmode=8da4w group_size=32" if bits == 4 else "pt2e_quantize=xnnpack_dynamic"
    settings = [
        *("base.model_class=smollm2", f"base.checkpoint={checkpoint}", f"base.params={params}"),
        *(f"model.{flag}=True" for flag in ("use_kv_cache", "use_sdpa_with_kv_cache")),
        *(f"quantization.{one}" for one in (*rounding.split(), 'embedding_quantize="8,0"')),
        *(f"backend.xnnpack.{flag}=True" for flag in ("enabled", "extended_ops")),
        *(f"export.max_{kind}_length={context}" for kind in ("seq", "context")),
        *("model.dtype_override=fp32", f"export.output_name={file}"),
    ]
    _run(
        sys.executable,
        "-m",
        "executorch.extension.llm.export.export_llm",
        *settings,
        cwd=file.parent,
    )


def optimum(name: str, bits: int, context: int, file: Path) -> None:
    options: dict[str, Any] = {"max_seq_len": context, "qlinear": f"8da{bits}w", "qembedding": "8w"}
    options |= {"use_custom_kv_cache": True}  # With use_custom_sdpa, GPT-2 does not export.
    options |= {"qlinear_group_size": 32} if bits == 4 else {}
    script = _OPTIMUM.format(name, str(folder := file.with_suffix("")), options)
    _run(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": os.environ["OPTIMUM"]})
    (folder / "model.pte").rename(file)


def gguf_file(model: Any, tokenizer: Any, bits: int, file: Path) -> None:
    """In Q8_0, or in Q4_0 with the table in Q8_0."""
    import gguf

    config, is_llama = model.config, model.config.model_type == "llama"
    kind = gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.GPT2
    writer = gguf.GGUFWriter(floats := file.with_suffix(".f32"), gguf.MODEL_ARCH_NAMES[kind])
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_feed_forward_length(config.intermediate_size if is_llama else 4 * config.hidden_size)
    if is_llama:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    else:
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    vocabulary = tokenizer.get_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if is_llama else "gpt-2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if re.search(r"[qk]_proj", name):  # llama.cpp rotates neighbours, and not halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        weight = weight.T if re.search(r"c_\w+\.weight", name) else weight
        own = names.get_name(name, (".weight", ".bias"))
        writer.add_tensor(own, weight.detach().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    _run(_tool("quantize"), "--token-embedding-type", "q8_0", floats, file, f"Q{bits}_0")
    floats.unlink()


def llama_cpp_speeds(file: Path, prompt: int, steps: int) -> tuple[float, float, float]:
    """Tokens a second for a prompt and for the steps after it, and the peak of memory in MB."""

    def bench(*sizes: Any) -> tuple[float, float]:
        command = _tool("bench"), "-m", file, "-t", 1, "-r", 3, "-o", "json", *sizes
        done = _run("/usr/bin/time", "-f", "%M", *command)
        return max(json.loads(done.stdout)[0]["samples_ts"]), int(done.stderr.split()[-1]) / 1000

    (prefill, peak), (decode, _) = (
        bench("-p", prompt, "-n", 0),
        bench("-p", 0, "-n", steps, "-d", prompt),
    )
    return prefill, decode, peak


def llama_cpp_perplexity(file: Path, text: Path, context: int, windows: int) -> float:
    sizes = "-c", context, "-b", context, "--chunks", windows, "-t", 1
    done = _run(_tool("perplexity"), "-m", file, "-f", text, *sizes)
    return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])


def _tool(name: str) -> Path:
    return Path(os.environ["LLAMA_CPP"], f"llama-{name}")


def _run(*command: Any, **options: Any) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=3600,
        **options,
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return done
