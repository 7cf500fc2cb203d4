"""Whole models through the quantizer, Vela and the TOSA reference model."""

import csv

import pytest
import torch
import transformers
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner, backend
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch import nn

from benchmarks.zoo import ZOO, Apply, build
from et_passkit import Observer, PasskitError, PasskitWarning, measure, plan, tune
from et_passkit.testing import assert_same_meaning
from support import lower_on_example

U55, U65, U85 = "arm:ethos-u55-128", "arm:ethos-u65-256", "arm:ethos-u85-256"


def lowered(model, inputs, target, **options):
    """The cost, and the SQNR on the reference model."""
    chosen = plan(target, **options)
    cost = measure(model, inputs, chosen, quantizer="int8")[1]
    assert "TOSA reference model" in chosen.report.accuracy.ran_on
    return cost, cost.sqnr_db


@pytest.mark.main_version
@pytest.mark.parametrize(
    ("name", "target", "share"),
    [
        ("espcn", U55, 0.5),
        ("space_to_depth", U85, 0.2),
        ("focus", U55, 0.25),
        ("focus", U65, 0.35),
        ("keyword_spotter", U85, 1.2),  # Stock's figure leaves out three operators on the CPU.
        ("squeeze_excite", U85, 0.65),
    ],
)
def test_a_small_model_is_as_exact_as_stock_and_keeps_its_lead(name, target, share):
    built = build(*ZOO[name])
    (stock, stock_db), (cost, db) = lowered(*built, target, only=[]), lowered(*built, target)
    assert (cost.delegates, cost.cpu_operators) == (1, 0)
    assert cost.estimate < share * stock.estimate
    assert db >= stock_db - 0.5 > 30


@pytest.mark.main_version
def test_a_command_stream_without_its_scratch_size_is_an_error_and_no_zero():
    edge = lower_on_example(
        *build(lambda: nn.Linear(8, 8), (1, 8)), U55, quantizer="int8", validation=False
    )
    (delegate,) = get_lowered_backend_modules(edge.exported_program().graph_module)
    delegate._processed_bytes = delegate.processed_bytes.replace(b"scratch_size", b"scratch_need")
    with pytest.raises(PasskitError, match="scratch is not known"):
        edge.to_executorch()


@pytest.mark.main_version
def test_an_overlapping_patch_embedding_reaches_the_npu():
    built = build(lambda: nn.Conv2d(3, 16, 7, 4, 3), (1, 3, 32, 48))
    assert measure(*built, U55, quantizer="int8", only=[])[1].delegates == 0
    cost, sqnr = lowered(*built, U55)
    assert (cost.delegates, cost.cpu_operators) == (1, 0)
    assert sqnr > 30


@pytest.mark.main_version
def test_a_channels_last_image_runs_in_float_and_stays_on_the_npu_in_int8():
    model, (image,) = build(lambda: nn.Conv2d(3, 8, 3), (1, 3, 16, 8))
    inputs = (image.contiguous(memory_format=torch.channels_last),)
    chosen = plan(U55)
    with pytest.warns(PasskitWarning, match="stays on the CPU"):
        edge = lower_on_example(model, inputs, chosen)
    assert "arm.pack_pixels" in [record.name for record in chosen.report.passes if record.changed]
    assert_same_meaning(model, edge, inputs)
    cost, sqnr = lowered(model, inputs, U55)
    assert (cost.delegates, cost.cpu_operators) == (1, 0)
    assert sqnr > 30


@pytest.mark.main_version
def test_a_channels_last_image_runs_through_a_packed_layer_that_is_kept_in_float():
    model, (image,) = build(
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)), (1, 3, 16, 8)
    )
    inputs = (image.contiguous(memory_format=torch.channels_last),)
    report = lower_on_example(model, inputs, U55, quantizer="int8", overrides={"0": "float"}).report
    assert "permute" in [remark.operator for remark in report.on_cpu]
    assert "ExecuTorch runtime" in report.accuracy.ran_on
    assert report.accuracy.outputs[0].sqnr_db > 30


@pytest.mark.main_version
@pytest.mark.parametrize(
    "reduce",
    [lambda y: (y - 1.5).relu().sum((2, 3)), lambda y: y.mean((2, 3))],
    ids=["sparse", "signed"],
)
def test_a_reduction_keeps_its_range_on_the_reference_model(reduce):
    built = build(
        lambda: nn.Sequential(nn.Conv2d(3, 32, 3, bias=False), Apply(reduce)), (1, 3, 18, 18)
    )
    (slow, stock), (fast, ours) = lowered(*built, U85, only=[]), lowered(*built, U85)
    assert ours >= stock - 1
    assert fast.estimate < slow.estimate


@pytest.mark.main_version
@pytest.mark.parametrize(("mode", "holds_weights"), [("Sram_Only", True), ("Shared_Sram", False)])
def test_sram_counts_the_arena_and_the_weights_that_lie_in_it(mode, holds_weights):
    partitioner = EthosUPartitioner(EthosUCompileSpec("ethos-u85-256", memory_mode=mode))
    cost = measure(*build(lambda: nn.Linear(512, 512), (1, 512)), partitioner, quantizer="int8")[1]
    floats_in_and_out = 2
    assert floats_in_and_out < cost.sram_kib - 230 * holds_weights < 60


@pytest.mark.main_version
def test_measuring_leaves_the_dumps_and_the_bytes_of_lower(tmp_path):
    class Watch(Observer):
        def before_pass(self, step):
            assert backend.vela_compile is compiler

    def partitioner():
        spec = EthosUCompileSpec("ethos-u55-128").dump_intermediate_artifacts_to(str(tmp_path))
        return EthosUPartitioner(spec)

    compiler = backend.vela_compile
    halves = nn.Sequential(nn.Linear(8, 8), Apply(lambda x: x.topk(8)[0]), nn.Linear(8, 64))
    built = build(lambda: halves, (1, 8))
    edge, cost = measure(*built, partitioner(), quantizer="int8", observers=[Watch()])
    (summary,) = tmp_path.rglob("*summary*.csv")
    last = float(next(csv.DictReader(summary.read_text().splitlines()))["cycles_total"])
    assert cost.delegates == 2
    assert cost.estimate > last
    plain = lower_on_example(*built, partitioner(), quantizer="int8")
    assert edge.to_executorch().buffer == plain.to_executorch().buffer


@pytest.mark.main_version
def test_a_hugging_face_vit_with_its_pooler_is_whole_on_the_u55():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
            config = transformers.ViTConfig(
                image_size=16, patch_size=8, num_hidden_layers=1, **sizes
            )
            self.vit = transformers.ViTModel(config)

        def forward(self, x):
            return self.vit(x).pooler_output

    cost = measure(*build(Pooled, (1, 3, 16, 16)), U55, quantizer="int8")[1]
    assert (cost.delegates, cost.cpu_operators) == (1, 0)


@pytest.mark.main_version
def test_tuning_for_size_takes_no_more_sram_than_stock():
    model, inputs = build(ZOO["espcn"][0], (1, 3, 32, 32))
    options = {"quantizer": "int8", "target_options": {"extra_flags": "--optimise=Size"}}
    tuning = tune(model, inputs, U55, validation=False, progress=False, **options)
    assert tuning.best.cost.sram_kib <= tuning.stock.cost.sram_kib
    assert (
        min(tuning.trials, key=lambda t: t.cost.estimate).cost.sram_kib > tuning.best.cost.sram_kib
    )


@pytest.mark.main_version
def test_tuning_does_not_prefer_stock_for_leaving_work_to_the_cpu():
    tuning = tune(*build(*ZOO["keyword_spotter"]), U85, quantizer="int8", progress=False)
    assert tuning.stock.cost.estimate < tuning.best.cost.estimate
    assert tuning.stock.cost.cpu_operators > tuning.best.cost.cpu_operators == 0


@pytest.mark.parametrize("flags", [[], ["--verbose-weights"]])
def test_vela_prints_only_what_it_is_asked_for(flags, capfd):
    board = {"extra_flags": flags} if flags else None
    lower_on_example(
        nn.Linear(8, 8), (torch.randn(1, 8),), U85, quantizer="int8", target_options=board
    )
    assert ("Network summary" in capfd.readouterr().out) == bool(flags)
