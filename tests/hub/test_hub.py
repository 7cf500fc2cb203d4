"""From a model's folder to text, through the command and through ExecuTorch's own runner."""

import numpy as np
import pytest
import soundfile
import timm
import torch
import transformers
from PIL import Image

import et_passkit
from et_passkit import PasskitError
from et_passkit.hub.generating import Generator
from support import decoder_of_letters, run_forked, save_tokenizer, tiny_decoder

TEXT = "the quick brown fox jumps over the lazy dog"


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A model that writes only letters, and its program in float."""
    folder = tmp_path_factory.mktemp("hub") / "Modèle one"
    model, tokenizer = decoder_of_letters(), save_tokenizer(folder)
    model.save_pretrained(folder)
    done = run_forked(
        "lower", f"HF:{folder}", "-t", "xnnpack", "--context", 24, "-o", folder / "a.pte"
    )
    assert "xnnpack.fuse_attention" in done.stdout
    ids = tokenizer("the fox", return_tensors="pt").input_ids
    written = model.generate(ids, max_length=24, do_sample=False)[0, ids.shape[1] :]
    assert len(set(written.tolist())) > 3
    return folder, tokenizer.decode(written)


def test_generate_streams_what_the_model_writes_until_the_context_is_full(chat):
    folder, expected = chat
    done = run_forked("generate", folder / "a.pte", "--tokenizer", folder, "--prompt", "the fox")
    assert done.stdout == f"{expected}\n" and "tokens a second" in done.stderr


@pytest.mark.main_version
def test_executorch_s_runner_writes_the_same(chat):
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    (folder, expected), pieces = chat, []
    runner = TextLLMRunner(str(folder / "a.pte"), str(folder / "tokenizer.json"))
    config = GenerationConfig(echo=False, temperature=0.0, max_new_tokens=12)
    runner.generate("the fox", config, pieces.append)
    assert "".join(pieces) == expected[:12]


def test_a_prompt_may_have_any_length_up_to_the_context(chat):
    model, generator = (
        transformers.AutoModelForCausalLM.from_pretrained(chat[0]),
        Generator(chat[0] / "a.pte"),
    )
    for ids in (torch.randint(259, (1, count)) for count in (24, 1, 23)):
        found = generator.logits(ids[0].tolist(), 0)
        torch.testing.assert_close(found, model(ids).logits[0, -1].detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("file", "more", "message"),
    [
        ("a.pte", ["--prompt", TEXT], "has 43 tokens, and the context holds 24"),
        ("a.pte", ["--prompt", ""], "has 0 tokens"),
        ("a.pte", [], "either --prompt"),
        ("a.pte", ["--recording", "config.json"], "takes --prompt"),
        ("config.json", ["--prompt", "a"], "is no program"),
        ("b.pte", ["--prompt", "a"], "is no file"),
    ],
)
def test_generate_refuses_with_the_way_out(chat, file, more, message):
    done = run_forked("generate", file, "--tokenizer", ".", *more, cwd=chat[0], succeeds=False)
    assert message in done.stderr


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("hf:{}", {"context": 65}, "takes from 2 to 64"),
        ("hf:{}", {"contxt": 8}, "Did you mean 'context'"),
        ("hf:{}", {"context": "many"}, "'many' does not fit"),
        ("hf:{}/absent/folder", {}, "cannot be loaded"),
        ("hub:{}", {}, "no loader 'hub'"),
        ("model", {}, "hf:NAME or timm:NAME"),
    ],
)
def test_a_wrong_name_or_option_is_refused(chat, name, options, message):
    with pytest.raises(PasskitError, match=message):
        et_passkit.lower(name.format(chat[0]), None, "xnnpack", model_options=options)


def test_the_output_does_not_replace_the_weights(chat):
    arguments = "hf:.", "-t", "xnnpack", "-o", "model.safetensors"
    assert "overwritten" in run_forked("lower", *arguments, cwd=chat[0], succeeds=False).stderr


@pytest.mark.parametrize("position", [-1, 24])
def test_a_position_outside_the_cache_is_an_error(chat, position):
    with pytest.raises(RuntimeError, match="failed"):
        Generator(chat[0] / "a.pte").logits([5], position)


def test_a_model_s_own_code_is_never_run(tmp_path):
    mapping = '{"AutoConfig": "own.Config", "AutoModel": "own.Model"}'
    (tmp_path / "config.json").write_text(f'{{"model_type": "own", "auto_map": {mapping}}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(PasskitError, match="needs code of its own"):
        et_passkit.lower(f"hf:{tmp_path}", None, "xnnpack")
    assert not (tmp_path / "ran").exists()


@torch.no_grad()
def test_four_bits_need_no_data_and_are_measured_by_perplexity(tmp_path):
    model, tokenizer = (
        tiny_decoder("gpt2", vocab_size=259, initializer_range=0.05),
        save_tokenizer(tmp_path),
    )
    model.save_pretrained(tmp_path)
    (text := tmp_path / "Held out.TXT").write_bytes(f"{TEXT}\r\n".encode("utf-8-sig"))
    options = {"model_options": {"context": 43}, "metrics": ["perplexity", "token_agreement"]}
    edge = et_passkit.lower(
        f"hf:{tmp_path}", None, "xnnpack", quantizer="dynamic-w4", validation=text, **options
    )
    scores = {score.name: score for score in edge.report.accuracy.scores}
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    exact = torch.nn.functional.cross_entropy(model(ids).logits[0, 7:-1], ids[0, 8:]).exp()
    assert scores["perplexity"].of_float == pytest.approx(float(exact), rel=1e-4)
    assert scores["perplexity"].lowered == pytest.approx(float(exact), rel=0.05)
    assert 0.5 < scores["token_agreement"].lowered <= 1
    assert "core.round_weights" in [record.name for record in edge.report.passes if record.changed]
    assert edge.report.cost.delegates <= 3


def test_an_encoder_reads_text_with_its_own_tokenizer(tmp_path):
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    config = transformers.BertConfig(vocab_size=259, num_labels=3, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    (text := tmp_path / "lines.txt").write_text("one\nand two\n")
    edge = et_passkit.lower(
        f"hf:{tmp_path}", None, "xnnpack", model_options={"context": 8}, validation=text
    )
    assert [tuple(port.shape) for port in edge.report.io.outputs] == [(1, 3)]
    assert edge.report.accuracy.batches == 2 and edge.report.cost.sqnr_db > 80


def test_a_classifier_of_timm_reads_photographs(tmp_path):
    model = timm.create_model("test_resnet", num_classes=5)
    timm.models._hub.save_for_hf(
        model, tmp_path / "model", model_args={"num_classes": 5}, safe_serialization=True
    )
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (50, 40), "orange").save(tmp_path / "photos/a.png")
    options = {"model_options": {"size": 32}, "validation": tmp_path / "photos"}
    edge = et_passkit.lower(f"timm:{tmp_path / 'model'}", None, "xnnpack", **options)
    assert tuple(edge.report.io.inputs[0].shape) == (1, 3, 32, 32) and edge.report.cost.sqnr_db > 80


@torch.no_grad()
def test_whisper_goes_from_a_recording_to_text(tmp_path):
    tokenizer = save_tokenizer(tmp_path, ["<|startoftranscript|>", "<|notimestamps|>"])
    sizes = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 259}
    lengths = {"max_source_positions": 25, "max_target_positions": 8, "init_std": 0.3}
    config = transformers.WhisperConfig(vocab_size=261, d_model=16, **sizes, **ids, **lengths)
    torch.manual_seed(0)
    (model := transformers.WhisperForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    soundfile.write(
        recording := tmp_path / "a.wav", np.sin(np.arange(6000) / 9) / 2, 16000, "FLOAT"
    )
    edge = et_passkit.lower(f"hf:{tmp_path}", None, "xnnpack")
    (pte := tmp_path / "a.pte").write_bytes(edge.to_executorch().buffer)
    assert sum(r.rewrites for r in edge.report.passes if r.name == "xnnpack.fuse_attention") == 2

    extractor, tokens = transformers.WhisperFeatureExtractor(), [259, 260]
    heard = extractor(
        soundfile.read(recording)[0], sampling_rate=16000, max_length=8000, return_tensors="pt"
    )
    while len(tokens) < 8:
        tokens.append(
            int(model(**heard, decoder_input_ids=torch.tensor([tokens])).logits[0, -1].argmax())
        )
    generator = Generator(pte)
    generator.hear(heard.input_features)
    assert list(generator.tokens(tokens[:2])) == tokens[2:]
    done = run_forked("generate", pte, "--tokenizer", tmp_path, "--recording", recording)
    assert done.stdout.strip() and set(done.stdout.strip()) <= set(tokenizer.decode(tokens[2:]))
