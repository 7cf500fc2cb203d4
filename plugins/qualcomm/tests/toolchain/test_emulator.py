"""The vendor's whole flow: its quantizer, its passes, the HTP compiler and the x86 emulator."""

import os

import pytest
import torch
from executorch import exir
from executorch.runtime import Runtime
from torch import nn
from torch.nn import functional

import et_passkit
from benchmarks.handwritten import HANDWRITTEN, TOKENS
from benchmarks.zoo import build
from et_passkit.engine import Program
from et_passkit.testing import Case, trained
from support import ROOT

if not os.environ.get("QNN_SDK_ROOT"):
    pytest.skip("no QNN SDK; make test sets one up on x86-64 Linux", allow_module_level=True)

from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext

from support import lower_on_example, seeded

pytestmark = pytest.mark.main_version
TARGET = "qualcomm:sm8650"


def compile_spec():
    options = utils.generate_htp_compiler_spec(use_fp16=True)
    return utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options)


def sqnr_db(edge, model, inputs):
    """The worst over the outputs, or minus infinity if one has the wrong shape."""
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    actual = [tensor.clone() for tensor in program.load_method("forward").execute(list(inputs))]
    expected = model(*inputs)
    return min(
        float(10 * torch.log10(wanted.square().sum() / (wanted - got).square().sum()).detach())
        if wanted.shape == got.shape
        else -torch.inf
        for wanted, got in zip(
            expected if isinstance(expected, tuple) else [expected], actual, strict=True
        )
    )


def assert_whole_and_right(model, inputs, target=TARGET, at_least=30, **options):
    edge, cost = et_passkit.measure(model, inputs, target, **options)
    assert (cost.delegates, cost.cpu_operators) == (1, 0), "something is on the CPU"
    sqnr = sqnr_db(edge, model, inputs)
    assert sqnr > at_least, f"{sqnr:.1f} dB is too little"
    return cost


class SideBySide(nn.ModuleList):
    def forward(self, *inputs):
        return tuple(model(x) for model, x in zip(self, inputs, strict=True))


def all_handwritten():
    """One model, since starting the compiler takes longer than compiling any of them."""
    models, inputs = zip(*(build(*case) for case in HANDWRITTEN.values()), strict=True)
    return SideBySide(models), sum(inputs, ())


def test_handwritten_operators_in_int8():
    assert_whole_and_right(*all_handwritten(), quantizer="int8")


def test_handwritten_operators_in_fp16_through_a_partitioner():
    plan = et_passkit.plan(QnnPartitioner(compile_spec()))
    cost = assert_whole_and_right(*all_handwritten(), plan, at_least=55)
    assert plan.target == TARGET
    assert cost.unit == "DDR bytes" and cost.estimate > 0


def small_linear():
    linear = nn.Linear(64, 64, bias=False)
    linear.weight.data *= 2e-4
    return linear


PARTS = {
    "w": lambda: nn.Parameter(torch.rand(64) + 0.5),
    "linear": lambda: nn.Linear(64, 64),
    "small": small_linear,
    "pool": lambda: nn.MaxPool2d(3, 2, 1),
    "conv": lambda: nn.Conv2d(4, 4, 1),
    "norm": lambda: trained(nn.BatchNorm2d(4)),
}


def case(forward, sizes=TOKENS):
    return Case("", forward, lambda: torch.randn(sizes), parts=PARTS).build()


def rms(x):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


def oblong_blocks(m, x):
    return x.view(1, 4, 4, 2, 4, 4).permute(0, 1, 3, 5, 2, 4).reshape(1, 32, 4, 4).relu()


def ceil_pool(m, x):
    return functional.max_pool2d(x, 3, 3, 1, ceil_mode=True)


def other_numerator(m, x):
    return m.w * (x.sigmoid() * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())


def two_casts(m, x):
    return (3 * x).int().float() + x.relu().bool().float()


def computed_bias(m, x):
    return m.norm(torch.conv2d(x, m.conv.weight, 2 * m.conv.bias))


WRONG = "dB is too little"
FAULTS = {
    "rms_norm": ("guard_rms_norm", lambda m, x: m.w * m.linear(rms(x)), TOKENS, "int8", WRONG),
    "numerator": ("guard_rms_norm", other_numerator, TOKENS, None, WRONG),
    "casts": ("guard_casts", two_casts, TOKENS, None, WRONG),
    "hadamard": ("guard_hadamard", lambda m, x: m.small(x), TOKENS, "int8", "on the CPU"),
    "ceil_mode": ("guard_max_pool", ceil_pool, (1, 8, 8, 9), "int8", f"-inf {WRONG}"),
    "unbatched": ("guard_max_pool", lambda m, x: m.pool(x), (8, 9, 9), None, "RecomposePadMax"),
    "oblong": ("lower_permute_rank", oblong_blocks, (1, 4, 8, 16), "int8", f"-inf {WRONG}"),
    "bias": ("core.fold_batch_norm", computed_bias, (1, 4, 8, 8), None, "FuseBatchNormWithConv"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_backend_goes_wrong_without_the_guard(fault):
    guard, forward, sizes, quantizer, symptom = FAULTS[fault]
    model, inputs = case(forward, sizes)
    assert_whole_and_right(model, inputs, quantizer=quantizer)
    name = guard if "." in guard else f"qualcomm.{guard}"
    with pytest.raises(Exception, match=symptom):
        assert_whole_and_right(model, inputs, quantizer=quantizer, disable=[name], validation=False)


def test_norms_and_odd_channel_orders_stay_in_one_delegate():
    def forward(m, x):
        image = torch.cat([x[:, :, i::2, j::2] for j in (0, 1) for i in (0, 1)], 1)
        centred = image - image.mean(1, keepdim=True)
        normalized = centred / (centred.square().mean(1, keepdim=True) + 1e-6).sqrt()
        return normalized * m.w[:, None, None] + 0.1

    assert_whole_and_right(*case(forward, (1, 16, 16, 16)), quantizer="int8")


def test_a_respelled_rms_norm_is_more_exact_in_fp16():
    model, inputs = case(lambda m, x: x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * m.w)
    stock = sqnr_db(et_passkit.lower(model, inputs, TARGET, only=[]), model, inputs)
    assert sqnr_db(et_passkit.lower(model, inputs, TARGET), model, inputs) > stock + 1


def test_an_etrecord_is_kept():
    edge = et_passkit.lower(*case(lambda m, x: m.linear(x)), TARGET, generate_etrecord=True)
    assert edge.to_executorch().get_etrecord().edge_dialect_program is not None


@pytest.mark.parametrize("entrance", ["drop_in", "wrapper"])
def test_the_vendors_open_flow_takes_our_entrances(entrance):
    model, inputs = build(*HANDWRITTEN["block_first_space_to_depth"])
    manager, spec = get_qnn_pass_manager_cls()(), compile_spec()
    program = manager.transform_for_export_pipeline(torch.export.export(model, inputs))
    passes = manager.get_to_edge_transform_passes(program, compiler_specs=spec)
    lower, partitioner = et_passkit.to_edge_transform_and_lower, QnnPartitioner(spec)
    if entrance == "wrapper":
        lower, partitioner = exir.to_edge_transform_and_lower, et_passkit.WithPasses(partitioner)
    with QnnManagerContext({"forward": spec}):
        edge = lower(program, passes, [partitioner], compile_config=utils.qnn_edge_config())
    assert not Program(edge.exported_program()).find({"permute"})
    assert sqnr_db(edge, model, inputs) > 55


def test_lowering_needs_a_chip():
    with pytest.raises(et_passkit.PasskitError, match="qualcomm:sm8650"):
        et_passkit.lower(*case(lambda m, x: x + 1), "qualcomm")


def test_a_dynamic_size_that_htp_refuses_is_explained():
    model, inputs = case(lambda m, x: m.linear(x))
    dynamic = ({1: torch.export.Dim("tokens", max=256)},)
    with pytest.raises(et_passkit.PasskitError, match=r"aten\.linear.*static shapes"):
        et_passkit.lower(model, inputs, TARGET, dynamic_shapes=dynamic)


def test_the_quantizer_does_not_clip_the_callers_mask():
    parts = {"mask": lambda: torch.full((8, 8), -torch.inf).triu(1)}
    model, inputs = Case("", lambda m, x: (x + m.mask).softmax(-1), (1, 8, 8), parts=parts).build()
    lower_on_example(model, inputs, TARGET, quantizer="int8")
    assert torch.equal(model.mask, parts["mask"]())


@pytest.mark.parametrize(
    ("name", "culprit"),
    [
        ("fourth_power_norm", "RecomposeRmsNorm"),
        ("block_first_space_to_depth", "RecomposePixelUnshuffle"),
    ],
)
@pytest.mark.parametrize("quantizer", [None, "int8"])
def test_the_audit_names_and_undoes_a_wrong_pass_of_the_backend(name, culprit, quantizer):
    plan = et_passkit.plan(TARGET, only=[], audit=True, on_failure="rollback")
    with pytest.warns(et_passkit.PasskitWarning, match=culprit):
        lower_on_example(*build(*HANDWRITTEN[name]), plan, quantizer=quantizer, min_sqnr_db=30)
    wrong = [r for r in plan.report.passes if r.verdict.status in ("failed", "rolled back")]
    assert {(r.name, r.verdict.status) for r in wrong} == {(culprit, "rolled back")}
    assert "HTP emulator" in plan.report.accuracy.ran_on


class Miscompiled(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.before = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.Tanh())
        self.wrong = HANDWRITTEN[name][0]()

    def forward(self, x):
        return self.wrong(self.before(x) + x).relu() * 2


@pytest.mark.parametrize("quantizer", [None, "int8"])
def test_a_loss_in_the_backend_is_bisected_and_replays(quantizer, tmp_path):
    built = build(lambda: Miscompiled("block_first_space_to_depth"), (1, 16, 16, 16))
    plan = et_passkit.plan(TARGET, only=[], reproducers=tmp_path)
    with pytest.raises(et_passkit.AccuracyError, match=r"in the backend, at zoo\.py:"):
        lower_on_example(*built, plan, quantizer=quantizer, min_sqnr_db=20)
    fault = plan.report.accuracy.backend_fault
    assert len(fault.operators) == 3 and "permute" in fault.operators
    with pytest.raises(et_passkit.AccuracyError, match="still computes"):
        et_passkit.replay(fault.reproducer)


def test_a_pool_that_the_compiler_gets_wrong_is_found_among_quantized_layers():
    def make():
        pool = nn.AvgPool2d(3, 2, 1, ceil_mode=True)
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Sigmoid(), pool, nn.Conv2d(8, 8, 1), nn.Tanh())

    plan = et_passkit.plan(TARGET, only=[])
    with pytest.raises(et_passkit.AccuracyError, match="reproducers="):
        lower_on_example(*build(make, (1, 3, 10, 10)), plan, quantizer="int8", min_sqnr_db=25)
    found = plan.report.accuracy
    assert found.lost_in == "backend" and found.stages["quantization"] > 30
    assert found.backend_fault.operators == ("avg_pool2d",)
    assert found.backend_fault.location.layer == "2"


def test_a_stored_reproducer_of_the_backend_still_replays():
    with pytest.raises(et_passkit.AccuracyError, match="still computes"):
        et_passkit.replay(ROOT / "tests/stored/reproducer-v2")


def test_the_emulator_runs_while_the_caller_has_its_own_loaded(monkeypatch):
    """Its threads are gone in a fork, where it would wait for them forever."""
    monkeypatch.setattr("et_passkit.accuracy.simulation.CALL_SECONDS", 90)
    model, inputs = build(lambda: nn.Conv2d(16, 64, 3), (1, 16, 64, 64))
    edge = et_passkit.lower(model, inputs, TARGET, validation=False)
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    method = program.load_method("forward")
    (expected,) = method.execute(inputs)
    assert torch.equal(et_passkit.simulator(edge)(*inputs), expected)


class Casts(nn.Module):
    def forward(self, x, mask):
        mask = mask[..., None]
        return x * mask.float(), x * (mask == 0).float()


class SignedCast(nn.Module):
    def forward(self, x, mask):
        return x * (mask[..., None] - 2).float()


@pytest.mark.parametrize("quantizer", ["int8", "a16w8"])
def test_a_padding_mask_keeps_its_value_as_floats(quantizer):
    inputs = torch.randn(1, 6, 8), torch.tensor([[1, 1, 1, 1, 0, 0]])
    assert_whole_and_right(Casts(), inputs, quantizer=quantizer)


def test_integers_below_zero_are_converted_on_the_cpu_and_stock_gets_them_wrong():
    inputs = torch.randn(1, 6, 8), torch.tensor([[1, 5, 1, 3, 0, 0]])
    ours, stock = (
        lower_on_example(
            SignedCast(), inputs, TARGET, quantizer="int8", validation=False, only=only
        )
        for only in (None, [])
    )
    assert sqnr_db(ours, SignedCast(), inputs) > 30
    assert sqnr_db(stock, SignedCast(), inputs) < 10


def test_a_16_bit_tanh_after_a_product_needs_its_guard():
    model, inputs = nn.Sequential(nn.Linear(32, 32), nn.Tanh()), (torch.randn(1, 16, 32),)
    assert_whole_and_right(model, inputs, quantizer="a16w8")
    options = {"quantizer": "a16w8", "validation": False, "disable": ["qualcomm.guard_tanh"]}
    assert sqnr_db(lower_on_example(model, inputs, TARGET, **options), model, inputs) < 10


def joined(clamp):
    """The values stay below 6, so the scale of the `cat` ends before that limit."""
    return Case(
        "",
        lambda m, x: torch.cat([clamp(m.a(x)), x], 1),
        lambda: torch.randn(1, 4, 6, 6),
        parts={"a": lambda: nn.Conv2d(4, 4, 1)},
    ).build()


def test_a_clamp_keeps_its_limits_on_the_scale_of_a_cat():
    model, inputs = joined(nn.ReLU6())
    assert_whole_and_right(model, inputs, quantizer="int8")
    assert_whole_and_right(*joined(lambda y: y.clamp(max=0.2).flip(2)), quantizer="int8")
    options = {"quantizer": "int8", "validation": False, "disable": ["qualcomm.guard_joined_clamp"]}
    assert sqnr_db(lower_on_example(model, inputs, TARGET, **options), model, inputs) < 15


def test_a_cat_gets_its_headroom_in_sixteen_bits():
    edge = lower_on_example(*joined(torch.relu), TARGET, quantizer="a16w8")
    (record,) = (record for record in edge.report.passes if record.name == "core.leave_headroom")
    assert record.changed and edge.report.accuracy.sqnr_db > 40


@pytest.mark.parametrize(
    ("weights", "image", "quantizer"),
    [(torch.channels_last, torch.contiguous_format, "int8"), (None, torch.channels_last, None)],
)
def test_channels_last_keeps_its_order_at_the_ports(weights, image, quantizer):
    model = nn.Conv2d(3, 4, 3).eval().to(memory_format=weights or torch.contiguous_format)
    inputs = (torch.randn(1, 3, 6, 5).to(memory_format=image),)
    report = lower_on_example(model, inputs, TARGET, quantizer=quantizer).report
    assert report.accuracy.sqnr_db > 30 and report.cost.delegates == 1
    assert {remark.operator for remark in report.on_cpu} == {"_clone_dim_order"}
    assert report.io.inputs[0].dim_order == inputs[0].dim_order()


def test_the_order_of_batches_does_not_matter():
    model, batches = seeded(lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()), (1, 3, 8, 8))
    data = [(batches[0][0] / 10,), *batches[1:8]]
    options = {"quantizer": "int8", "validation": batches[8:]}
    dim_first, dim_last = (
        et_passkit.measure(model, batches[0], TARGET, calibration=ordered, **options)[1].sqnr_db
        for ordered in (data, data[::-1])
    )
    assert dim_first == dim_last > 30


def test_float_is_refused_only_on_a_chip_without_half_precision():
    with pytest.raises(et_passkit.PasskitError, match="sxr1230p has no half precision"):
        et_passkit.lower(*case(lambda m, x: m.linear(x)), "qualcomm:sxr1230p")
    skipping = {"target_options": {"skip_operators": "aten.sigmoid.default"}}
    edge = et_passkit.lower(*case(lambda m, x: x.sigmoid()), TARGET, **skipping)
    assert edge.report.cost.delegates == 0
