"""Every result here is of the ``.pte``, on the runtime's OpenVINO backend."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import et_passkit
from et_passkit import engine
from et_passkit.testing import Case, assert_conforms, assert_pass

pytestmark = pytest.mark.main_version
IMAGE, TOKENS = (1, 3, 16, 16), (1, 12, 64)


def chain(name, shape, layers):
    return Case(name, lambda m, x: m.a(x), shape, parts={"a": lambda: nn.Sequential(*layers())})


def separable():
    first = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()
    return *first, nn.Conv2d(16, 16, 3, groups=16), nn.ReLU(), nn.Conv2d(16, 4, 3)


CNN = chain("cnn", IMAGE, separable)
BLOCK = chain("block", TOKENS, lambda: [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)])
WIDE = chain("wide", (4, 512), lambda: [nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 8)])


def lowered(case, quantizer=None, **options):
    model, (x,) = case.build()
    random = torch.Generator().manual_seed(0)
    batches = [(torch.randn(x.shape, generator=random),) for _ in range(6)]
    data = {"calibration": batches[:4] if quantizer else None, "validation": batches[4:]}
    return et_passkit.lower(model, (x,), "openvino", quantizer=quantizer, **data, **options)


def assert_whole(edge, least_db):
    cost, accuracy = edge.report.cost, edge.report.accuracy
    assert (cost.delegates, cost.cpu_operators) == (1, 0)
    assert accuracy.is_simulated and accuracy.sqnr_db > least_db


def stock_quantizer():
    from et_passkit_openvino.toolchain.presets import OpenVINOQuantizer

    return OpenVINOQuantizer()


def test_it_conforms_and_ships_in_every_preset():
    assert_conforms("openvino", graphs=4)


def test_int8_takes_a_block_on_which_the_stock_quantizer_crashes():
    assert_whole(lowered(BLOCK, "int8"), 30)
    with pytest.raises(Exception, match="Dimension out of range"):
        lowered(BLOCK, stock_quantizer())


WITHOUT_VNNI = """
import runpy, sys
tests = runpy.run_path(sys.argv[1])
for vnni in (False, True):
    options = {"target_options": {"vnni": vnni}, "min_sqnr_db": 0}
    stages = tests["lowered"](tests["CNN"], "int8", **options).report.accuracy.stages
    print(stages["quantization"], stages["backend"])
"""


def test_int8_does_not_saturate_on_a_cpu_without_vnni():
    command = [sys.executable, "-c", WITHOUT_VNNI, __file__]
    printed = subprocess.check_output(command, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    narrow, narrow_shipped, full, full_shipped = map(float, printed.split())
    assert narrow_shipped > max(30, narrow - 0.5) and full_shipped < full - 5


@pytest.mark.parametrize(("preset", "bytes_each"), [("int8", 1.2), ("w8", 1.2), ("w4", 0.8)])
def test_weights_stay_compressed_in_the_file(preset, bytes_each):
    edge = lowered(WIDE, preset)
    assert_whole(edge, 18 if preset == "w4" else 30)
    assert len(edge.to_executorch().buffer) < bytes_each * 512 * 520


def test_presets_mix_by_layer():
    edge = lowered(WIDE, "int8", overrides={"a.0": "w8"})
    assert_whole(edge, 30)
    assert len(edge.to_executorch().buffer) < 1.2 * 512 * 520


def test_a_model_that_arrives_with_folded_weights_lowers():
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    model, inputs = WIDE.build()
    # Without VNNI, the products of neighbouring inputs are added in 16 bits. One alone always fits.
    for layer in model.a[::2]:
        layer.weight.data[:, ::2] = 0
    observed = prepare_pt2e(torch.export.export(model, inputs).module(), stock_quantizer())
    observed(*inputs)
    folded, name = torch.export.export(convert_pt2e(observed), inputs), "openvino.expand_dequantize"
    edge = et_passkit.lower(folded, inputs, "openvino")
    without = et_passkit.lower(folded, inputs, "openvino", disable=[name])
    assert engine.Program(without.exported_program()).find({"dequantize"})
    assert not engine.Program(edge.exported_program()).find({"dequantize"})
    assert_whole(edge, 25)


def recurrent(m, x):
    return m.a(x)[0]


@pytest.mark.parametrize(
    ("case", "quantizer"),
    [
        (chain("padded", IMAGE, lambda: [nn.AvgPool2d(3, 1, 1)]), "int8"),
        (chain("overhanging", (1, 2, 8, 8, 8), lambda: [nn.AvgPool3d(3, 2, 1, True)]), None),
        (chain("adaptive", IMAGE, lambda: [nn.AdaptiveMaxPool2d(3)]), None),
        (chain("group_norm", IMAGE, lambda: [nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8)]), "int8"),
        (Case("lstm", recurrent, (3, 1, 8), parts={"a": lambda: nn.LSTM(8, 8)}), "int8"),
    ],
    ids=str,
)
def test_a_layer_that_stock_loses_is_whole_and_right(case, quantizer):
    assert_whole(lowered(case, quantizer), 25 if quantizer else 100)


@pytest.mark.parametrize("quantizer", [None, "int8"])
def test_channels_last_is_kept_from_the_backend_that_would_misread_it(quantizer):
    model, (x,) = CNN.build()
    inputs = (x.to(memory_format=torch.channels_last),)
    data = {"quantizer": quantizer, "calibration": quantizer and [inputs]}
    report = et_passkit.lower(model, inputs, "openvino", **data).report
    assert report.cost.delegates == 1 and report.accuracy.sqnr_db > (30 if quantizer else 100)
    assert ["channels-last" in remark.text for remark in report.on_cpu] == [True, True]


@pytest.mark.parametrize(
    "options", [{"quantized_io": True}, {"quantizer": "auto", "min_sqnr_db": 35}], ids=str
)
def test_integer_buffers_and_auto(options):
    edge = lowered(WIDE, **{"quantizer": "int8"} | options)
    assert_whole(edge, options.get("min_sqnr_db", 30))
    assert edge.report.io.is_quantized == ("quantized_io" in options)


def test_a_quantized_value_may_be_read_on_both_sides_of_a_cpu_operator():
    def forward(m, x):
        y = m.a(x).relu()
        return m.c(torch.cat([m.b(y).atan(), y], 2))

    parts = dict.fromkeys("abc", lambda: nn.Conv2d(3, 3, 1))
    report = lowered(Case("", forward, IMAGE, parts=parts), "int8").report
    assert report.cost.delegates == 2 and report.accuracy.sqnr_db > 30


@pytest.mark.parametrize("join", [torch.logical_and, torch.logical_or, torch.logical_xor])
def test_logic_takes_numbers_and_booleans(join):
    case = Case("", lambda m, x: join(x > 0, x.roll(1, -1).relu()))
    assert_pass("openvino.respell_logic", *case.build())


def test_a_joined_mask_stays_in_the_delegate_at_any_length():
    def masked(m, x):
        shown = torch.logical_and(x > -1, x < 1)
        return functional.softmax(x.masked_fill(~shown, -9), -1)

    shapes = ({1: torch.export.Dim("tokens", max=32)},)
    edge = lowered(Case("", masked, TOKENS), dynamic_shapes=shapes)
    assert_whole(edge, 100)
    with et_passkit.simulator(edge) as run:
        torch.testing.assert_close(run(x := torch.randn(1, 30, 64)), masked(None, x))


def test_the_report_has_a_time_and_the_partitioners_reasons():
    edge, cost = et_passkit.measure(*Case("", lambda m, x: x.sin().atan()).build(), "openvino")
    assert (cost.unit, cost.is_timed) == ("ms", True) and cost.estimate > 0
    (remark,) = edge.report.on_cpu
    assert remark.text == "stays on the CPU: OpenVINO does not convert aten.atan.default"


def test_no_telemetry_is_loaded_and_the_library_is_found(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('It was imported.')")
    script = (
        "import os, et_passkit_openvino.toolchain.lowering; open(os.environ['OPENVINO_LIB_PATH'])"
    )
    environment = {k: v for k, v in os.environ.items() if k != "OPENVINO_LIB_PATH"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
