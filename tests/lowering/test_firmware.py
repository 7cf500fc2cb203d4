"""Integer buffers, the `.pte` for a microcontroller, its header, and where the cycles go."""

import shutil
import subprocess

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime
from torch import nn

import et_passkit
from et_passkit import PasskitError, Report
from et_passkit.testing import Case
from et_passkit.verification.noise import sqnr_db
from support import HTP, U55, U85, needs_qnn, seeded

pytestmark = pytest.mark.end_to_end


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 16, 3, padding=1), nn.Linear(16 * 16 * 16, 10)

    def forward(self, x):
        features = self.conv(x).relu()
        return self.head(features.flatten(1))


def lowered(target, make=Net, shape=(1, 3, 16, 16), enable=(), quantizer="int8", **options):
    model, batches = seeded(make, shape, 4)
    plan = et_passkit.plan(target, enable=enable)
    edge = et_passkit.lower(
        model, batches[0], plan, quantizer=quantizer, calibration=batches, **options
    )
    return model, batches[1][0], edge, plan.report


def codes_for(x, port):
    codes = (x / port.scale).round() + port.zero_point
    return codes.clamp(port.quant_min, port.quant_max).to(getattr(torch, port.dtype))


@pytest.fixture(scope="module")
def on_u55():
    return lowered(U55, quantized_io=True, enable=["arm.channels_last_io"])


def test_integer_buffers_leave_only_the_npu(on_u55):
    model, x, edge, report = on_u55
    (given,), (result,) = report.io.inputs, report.io.outputs
    assert (given.dtype, given.shape, given.dim_order) == ("int8", (1, 3, 16, 16), (0, 2, 3, 1))
    with et_passkit.simulator(edge) as simulator:
        codes, floats = simulator(codes_for(x, given)), simulator(x)
    torch.testing.assert_close((codes.float() - result.zero_point) * result.scale, floats)
    assert sqnr_db(model(x), floats) > 25
    assert report.accuracy.is_simulated and report.accuracy.sqnr_db > 25
    et_passkit.to_executorch(edge)
    assert (report.firmware.kernels, report.firmware.backends) == ((), ("EthosUBackend",))
    assert Report.from_json(report.to_json()).io == report.io


@pytest.mark.parametrize(
    "target", ["xnnpack", pytest.param(HTP, marks=[needs_qnn, pytest.mark.main_version])]
)
def test_integer_buffers_on_other_targets(target):
    """XNNPACK's quantizer leaves both of these edges in float."""
    make = lambda: nn.Sequential(nn.Tanh(), nn.Linear(16, 8), nn.Softmax(-1))  # noqa: E731
    _, x, edge, report = lowered(target, make, (4, 16), quantized_io=True)
    with et_passkit.simulator(lowered(target, make, (4, 16))[2]) as with_float_edges:
        expected = with_float_edges(x)
    (given,), (result,) = report.io.inputs, report.io.outputs
    with et_passkit.simulator(edge) as simulator:
        assert simulator.is_simulated
        codes = simulator(codes_for(x, given))
    assert not codes.is_floating_point()
    assert sqnr_db(expected, (codes.float() - result.zero_point) * result.scale) > 30


@pytest.mark.main_version
@pytest.mark.parametrize(
    ("target", "dtype"), [(U85, "int16"), pytest.param(HTP, "uint16", marks=needs_qnn)]
)
def test_buffers_of_sixteen_bits(target, dtype):
    model, x, edge, report = lowered(target, quantizer="a16w8", quantized_io=True)
    (given,), (result,) = report.io.inputs, report.io.outputs
    assert given.dtype == result.dtype == dtype
    with et_passkit.simulator(edge) as simulator:
        assert simulator.is_simulated
        codes = simulator(codes_for(x, given))
    assert sqnr_db(model(x), (codes.float() - result.zero_point) * result.scale) > 35


def test_integer_buffers_need_a_quantizer():
    with pytest.raises(PasskitError, match="Add quantizer='int8'"):
        et_passkit.lower(nn.Linear(2, 2), (torch.ones(1, 2),), "xnnpack", quantized_io=True)


def test_the_pte_is_one_array_with_cortex_m_kernels():
    _, _, edge, report = lowered(U85)
    pte = et_passkit.to_executorch(edge).buffer
    assert pte == et_passkit.to_executorch(edge).buffer
    assert report.firmware.kernels == (
        "cortex_m::dequantize_per_tensor.out",
        "cortex_m::quantize_per_tensor.out",
    )
    assert pte[8:12] != b"eh00"  # The header that a file with segments has.
    assert deserialize_pte_binary(pte).program.backend_delegate_data
    assert report.firmware.scratch_bytes >= 16 * 16 * 16


def test_a_buffer_ships_with_its_first_value():
    case = Case(
        "counter",
        lambda m, x: x + m.state.add_(1),
        (2,),
        parts={"state": lambda: torch.full((2,), 5.0)},
    )
    model, (x,) = case.build()
    pte = et_passkit.to_executorch(et_passkit.lower(model, (x,), "xnnpack")).buffer
    program = Runtime.get().load_program(pte)
    torch.testing.assert_close(program.load_method("forward").execute([x])[0], x + 6)


def test_a_buffer_may_take_the_result_of_a_trained_layer():
    """ExecuTorch's own `to_executorch` raises here."""
    parts = {"layer": lambda: nn.Linear(2, 2), "state": lambda: torch.ones(2)}
    case = Case(
        "recurrent", lambda m, x: m.state.copy_(m.layer(x + m.state)) * 2, (2,), parts=parts
    )
    model, (x,) = case.build()
    pte = et_passkit.to_executorch(et_passkit.lower(model, (x,), "core")).buffer
    program = Runtime.get().load_program(pte)
    torch.testing.assert_close(program.load_method("forward").execute([x])[0], model(x))


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_the_header_compiles_and_says_what_the_report_does(on_u55, tmp_path):
    _, _, edge, report = on_u55
    et_passkit.to_executorch(edge)
    (tmp_path / "model.h").write_text(report.to_header("3 Détecteur */"))
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "model.h"
        #define M(name) MODEL_3_DETECTEUR_##name
        static M(INPUT0_TYPE) input[M(INPUT0_ELEMENTS)];
        static const int order[] = M(INPUT0_DIM_ORDER);
        int main(void) {
            printf("%zu %d %d %d %.9g", sizeof input, order[3], M(ARENA_BYTES),
                   M(OUTPUT0_ZERO_POINT), M(OUTPUT0_SCALE));
        }
    """)
    subprocess.run(["cc", "-Wall", "-Werror", "main.c", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "main"], text=True).split()
    (result,) = report.io.outputs
    expected = [768, 1, report.firmware.arena_bytes, result.zero_point, result.scale]
    assert list(map(float, printed)) == pytest.approx(expected)


def test_a_header_has_room_for_the_largest_dynamic_size():
    def header(size):
        model, inputs = nn.Linear(16, 4), (torch.ones(2, 16),)
        edge = et_passkit.lower(model, inputs, "xnnpack", dynamic_shapes=({0: size},))
        edge.to_executorch()
        return edge.report.to_header("net")

    bounded = header(torch.export.Dim("n", max=64))
    assert "NET_OUTPUT0_ELEMENTS 256\n" in bounded and "NET_INPUT0_MAX_SHAPE {64, 16}" in bounded
    with pytest.raises(et_passkit.PasskitError, match="has no bound"):
        header(torch.export.Dim("n"))


def test_a_header_needs_the_pte():
    with pytest.raises(PasskitError, match="to_executorch"):
        Report().to_header()


def test_cycles_are_traced_to_the_models_lines(on_u55):
    report = on_u55[3]
    assert sum(row.estimate for row in report.profile) == pytest.approx(report.cost.estimate)
    rows = {row.module: row for row in report.profile if row.location}
    assert sum(row.estimate for row in rows.values()) > 0.99 * report.cost.estimate
    assert "self.head(" in rows["head"].location.code
    assert (rows["head"].bound, rows["conv"].bound) == ("memory", "compute")
    assert f"{rows['head'].estimate:,.0f}" in str(report)
    assert f"{rows['conv'].estimate:,.0f}" in report.to_html()


@pytest.mark.main_version
def test_a_cortex_m_alone_gets_its_int8_kernels():
    _, _, edge, report = lowered("arm:cortex-m55", quantized_io=True)
    assert "Cortex-M" in report.accuracy.ran_on and report.accuracy.sqnr_db > 25
    et_passkit.to_executorch(edge)
    assert report.firmware.backends == ()
    for layer in ("conv2d", "linear"):
        assert any(k.startswith(f"cortex_m::quantized_{layer}") for k in report.firmware.kernels)
