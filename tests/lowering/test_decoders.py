"""Decoders that users wrap themselves: as two methods, already quantized, and on the NPUs."""

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime
from torch import nn

import et_passkit
from benchmarks.decoder_models import Plain
from et_passkit.testing import assert_pass
from et_passkit.verification.noise import sqnr_db
from support import HTP, U85, Case, needs_qnn, tiny_decoder

TOKENS = torch.randint(128, (1, 16), generator=torch.Generator().manual_seed(0))


def calls(start, end, count=1, tokens=TOKENS):
    return [
        (tokens[:, k : k + count].clone(), torch.arange(k, k + count))
        for k in range(start, end, count)
    ]


def in_two_methods(step, target, **options):
    data = {"prefill": calls(0, 4, 4), "decode": calls(4, 16)}
    examples = {name: own[0] for name, own in data.items()}
    return et_passkit.lower(
        dict.fromkeys(data, step), examples, target, calibration=data, **options
    )


def weights_in(model):
    return sum(weight.numel() for weight in model.parameters())


@torch.no_grad()
def test_prefill_and_decode_share_the_cache_and_store_each_weight_once():
    model = tiny_decoder(hidden_size=128, intermediate_size=512, vocab_size=1024)
    edge = in_two_methods(step := Plain(model, 16), "xnnpack", quantizer="dynamic-w8")
    pte = edge.to_executorch().buffer
    program = Runtime.get().load_program(pte)
    for name, inputs in [("prefill", *calls(0, 4, 4)), *(("decode", own) for own in calls(4, 8))]:
        assert sqnr_db(step(*inputs), program.load_method(name).execute(inputs)[0]) > 25
    assert len(pte) < 1.25 * weights_in(model)  # The table is a third of them, and also the head.
    assert deserialize_pte_binary(pte).named_data.buffers


def test_four_bits_come_in_groups_and_gain_from_data():
    torch.manual_seed(0)
    model, mixing = nn.Linear(128, 64), torch.randn(16, 128)
    model.weight.data[:, :4] *= 20  # With one scale for a row, these would drown the rest.
    *batches, (unseen,) = [(torch.randn(64, 16) @ mixing,) for _ in range(9)]
    unseen[:, :4], figures = 0, []
    for data in (None, [(x * (torch.arange(128) >= 4),) for (x,) in batches]):
        edge = et_passkit.lower(
            model, batches[0], "xnnpack", quantizer="dynamic-w4", calibration=data
        )
        with et_passkit.simulator(edge) as run:
            figures.append(sqnr_db(model(unseen).detach(), run(unseen)))
    assert figures[0] > 6 and figures[1] > figures[0] + 6


def test_four_bits_are_not_rounded_for_the_first_token_alone():
    torch.manual_seed(0)
    model, mixing = nn.Linear(128, 64), torch.randn(16, 128)
    *batches, (unseen,) = [(torch.randn(64, 16) @ mixing,) for _ in range(9)]
    for (x,) in batches:
        x[0, 0] = 30_000
    edge = et_passkit.lower(
        model, (unseen,), "xnnpack", quantizer="dynamic-w4", calibration=batches
    )
    with et_passkit.simulator(edge) as run:
        assert sqnr_db(model(unseen).detach(), run(unseen)) > 30


@pytest.mark.parametrize(("offset", "rewrites"), [(300.0, 2), (3.0, 0)])
@torch.no_grad()
def test_features_that_are_always_huge_do_not_drown_the_others(offset, rewrites):
    torch.manual_seed(0)
    layers = {"a": lambda: nn.Linear(64, 32), "b": lambda: nn.Linear(64, 32, bias=False)}
    model, _ = Case("", lambda m, x: m.a(x) * m.b(x), (1, 32, 64), parts=layers).build()
    model.a.weight[:, :2] = model.b.weight[:, :2] = 0
    *batches, (unseen,) = [
        (torch.randn(1, 32, 64) + offset * (torch.arange(64) < 2),) for _ in range(17)
    ]
    figures, name = [], "xnnpack.center_features"
    for disable in ([name], []):
        options = {"calibration": batches, "disable": disable, "min_sqnr_db": 0}
        edge = et_passkit.lower(model, batches[0], "xnnpack", quantizer="dynamic-w8", **options)
        with et_passkit.simulator(edge) as run:
            figures.append(sqnr_db(model(unseen), run(unseen)))
    (record,) = (record for record in edge.report.passes if record.name == name)
    assert (record.rewrites, edge.report.cost.delegates) == (rewrites, 1)
    assert figures[1] > 33 and (figures[1] > figures[0] + 20) == bool(rewrites)


def test_each_token_has_a_scale_of_its_own_in_the_graph_as_on_the_runtime():
    torch.manual_seed(0)
    (x := torch.randn(1, 8, 32))[0, 0] *= 1000
    report = et_passkit.lower(nn.Linear(32, 32), (x,), "xnnpack", quantizer="dynamic-w8").report
    assert min(report.accuracy.stages.values()) > 35


def test_a_loud_first_token_does_not_hide_the_others():
    torch.manual_seed(0)
    (x := torch.randn(1, 8, 32))[0, 0] *= 1000
    with pytest.raises(et_passkit.AccuracyError, match="mostly noise"):
        et_passkit.lower(nn.Linear(32, 32), (x,), "xnnpack", quantizer="int8", calibration=[(x,)])


@torch.no_grad()
def test_the_static_cache_of_transformers_just_works():
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    (model := tiny_decoder()).generation_config.update(
        use_cache=True, cache_implementation="static"
    )
    step = TorchExportableModuleWithStaticCache(model, 1, 16)
    runs = [dict(zip(("input_ids", "cache_position"), own, strict=True)) for own in calls(0, 4)]
    edge = et_passkit.lower(step, runs[0], "xnnpack")
    with et_passkit.simulator(edge) as run:
        found = torch.cat([run(**own) for own in runs], 1)
    torch.testing.assert_close(found, model(TOKENS[:, :4]).logits, rtol=1e-4, atol=1e-4)
    assert "xnnpack.fuse_attention" in [
        record.name for record in edge.report.passes if record.changed
    ]


def test_a_model_that_torchao_has_quantized_ships():
    from torchao import quantization as ao

    groups = ao.PerGroup(32)
    model = tiny_decoder(tie_word_embeddings=False, pad_token_id=0)
    ao.quantize_(model.model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, groups))
    alone = model.lm_head, model.model.embed_tokens
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, groups), lambda own, _: own in alone)
    edge = et_passkit.lower(Plain(model, 16), calls(0, 1)[0], "xnnpack")
    edge.to_executorch()
    kernels = {"quantized_decomposed::embedding_4bit.out", "llama::custom_sdpa.out"}
    assert kernels <= {*edge.report.firmware.kernels} and edge.report.cost.sqnr_db > 25


@pytest.mark.main_version
@torch.no_grad()
def test_on_the_u85_the_cache_is_ports_and_the_layer_is_whole():
    model = tiny_decoder()
    hidden, step = model.model.embed_tokens(TOKENS), Plain(model, 8, ends=False)
    data = calls(0, 8, tokens=hidden)
    edge = et_passkit.lower(step, data[0], U85, quantizer="a16w8", calibration=data)
    assert edge.report.cost.delegates == 1
    assert "arm.wide_layer_norm" in [record.name for record in edge.report.passes if record.changed]
    assert ["int64" in remark.text for remark in edge.report.on_cpu] == [True]
    assert [port.fed_by for port in edge.report.io.inputs] == [None, None, 1, 2]
    with et_passkit.simulator(edge) as run:
        pairs = [(step(*own), run(*own)) for own in calls(0, 4, tokens=hidden[:, 8:])]
    assert sqnr_db(*map(torch.cat, zip(*pairs, strict=True))) > 25


@needs_qnn
@pytest.mark.main_version
def test_on_htp_both_methods_are_whole_and_share_their_weights():
    model = tiny_decoder(hidden_size=128, intermediate_size=2048)
    edge = in_two_methods(Plain(model, 16), HTP, quantizer="a16w8")
    for report in edge.report.methods.values():
        assert (report.cost.delegates, report.cost.cpu_operators) == (1, 0)
        assert report.accuracy.is_simulated and report.cost.sqnr_db > 25
    assert len(edge.to_executorch().buffer) < 1.7 * weights_in(model)


@pytest.mark.parametrize("positions", [(3,), (-1,), (5, 0, 5)])
def test_ports_get_the_rows_that_the_buffer_would(positions):
    class Writes(nn.Module):
        def forward(self, cache, rows, places):
            (own := cache.clone())[:, :, places] = rows
            return own * 2, own

    inputs = torch.randn(1, 2, 6, 4), torch.randn(1, 2, len(positions), 4), torch.tensor(positions)
    outcome = assert_pass("core.cache_as_ports", Writes(), inputs, target="arm")
    assert not outcome.find("index_put")
