"""The board's settings, from the user's words to the vendor's compiler."""

import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from torch import nn

import et_passkit
from et_passkit import PasskitError, PasskitWarning, Report
from support import HTP, U55, U85, lower_on_example, needs_qnn, seeded

BOARD = """; Ours
[System_Config.My_Board]
inherit=System_Config.Ethos_U55_High_End_Embedded
OffChipFlash_clock_scale=0.015625
"""


def measured(target, **options):
    model, (inputs,) = seeded(lambda: nn.Linear(128, 128), (1, 128), 1)
    plan = et_passkit.plan(target, target_options=options)
    edge, cost = et_passkit.measure(model, inputs, plan, quantizer="int8", validation=False)
    return edge, cost, plan


def passes(target, **options):
    return {step.name for step in et_passkit.plan(target, target_options=options).steps}


def test_the_memory_mode_reaches_vela_and_the_report():
    _, flash, _ = measured(U55)
    _, sram, plan = measured(U55, **{" Memory-Mode": "sram_only "})
    assert sram.estimate < flash.estimate / 2
    assert Report.from_json(plan.report.to_json()).target_options == {"memory_mode": "Sram_Only"}
    assert "memory_mode=Sram_Only" in plan.report.to_html()


def test_a_config_is_read_as_an_editor_saves_it(tmp_path):
    (clean := tmp_path / "board.ini").write_text(BOARD)
    typed = BOARD.replace("OffChipFlash", "offchipflash") + 'AXI0_port = "SRAM"  # As before.\n'
    (messy := tmp_path / "Mon café.INI").write_text(typed, encoding="utf-8-sig", newline="\r\n")
    (edge, slow, plan), (twin, _, _) = (measured(U55, config=file) for file in (clean, messy))
    assert plan.report.target_options["system_config"] == "My_Board"
    assert slow.estimate > 3 * measured(U55)[1].estimate
    assert et_passkit.to_executorch(edge).buffer == et_passkit.to_executorch(twin).buffer


def test_a_key_that_vela_would_ignore_is_a_warning(tmp_path):
    (file := tmp_path / "board.ini").write_text(BOARD + "core_clok=1e9")
    with pytest.warns(PasskitWarning, match="will ignore core_clok in "):
        passes(U55, config=file)


def test_rewrites_follow_the_memory():
    slow_weights, packing = "core.share_weight_scales", "arm.pack_pixels"
    assert slow_weights in passes(U55) - passes(U55, memory_mode="Sram_Only")
    assert slow_weights in passes(U85, memory_mode="Shared_Sram") - passes(U85)
    assert packing in passes(U55) - passes(U55, extra_flags="--optimise Size")
    own = EthosUPartitioner(EthosUCompileSpec("ethos-u55-128", memory_mode="Sram_Only"))
    assert passes(own) == passes(U55, memory_mode="Sram_Only")


@pytest.mark.parametrize(
    ("options", "is_packed"),
    [
        ({}, True),
        ({"memory_mode": "Dedicated_Sram_512KB"}, True),
        ({"memory_mode": "Dedicated_Sram_384KB"}, False),
        ({"memory_mode": "Dedicated_Sram_512KB", "extra_flags": "--arena-cache-size=4096"}, False),
    ],
)
def test_pixels_are_packed_if_the_result_stays_in_sram(options, is_packed):
    model, (inputs,) = seeded(lambda: nn.Conv2d(3, 16, 5, padding=2), (1, 3, 144, 144), 1)
    plan = et_passkit.plan(U85, target_options=options, only=["arm.pack_pixels"])
    plan.pre_quant(torch.export.export(model, inputs))
    assert (plan.report.rewrites == 1) == is_packed != ("spill" in str(plan.report))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (U55, {"memory": "x"}, "Did you mean 'memory_mode'.*system_config, memory_mode, config"),
        (U55, {"memory_mode": "Fast"}, "Give one of Sram_Only, Shared_Sram, Dedicated_Sram"),
        (U55, {"config": "nowhere.ini"}, "nowhere.ini cannot be read"),
        (U55, {"extra_flags": "--memory-mode=Sram_Only"}, "as the option memory_mode"),
        (U55, {"extra_flags": "--system Other"}, "as the option system_config"),
        (U55, {"extra_flags": "--accelerator-config ethos-u85-256"}, "ask Vela for ethos-u85-256"),
        (U55, {"extra_flags": "--accel=ethos-u55-32"}, "ask Vela for ethos-u55-32"),
        (U55, {"system_config": "Ethos_U85_SYS_DRAM_Mid"}, "describes an Ethos-U85"),
        (U55, {"sram_kib": "much"}, "Give a number"),
        (U55, {"flash_kib": -1}, "above zero"),
        ("arm", {"memory_mode": "Sram_Only"}, "is for an Ethos-U"),
        ("xnnpack", {"memory_mode": "Sram_Only"}, "Its options: sram_kib, flash_kib"),
        (HTP, {"performance_mode": "turbo"}, "Give one of burst, "),
        (HTP, {"profile_level": 9}, "Give one of 0, 1, 2, 3"),
        (U55, {"max_scratch_size": 0}, "above zero"),
        (U55, ["Sram_Only"], "Give a dictionary"),
    ],
)
def test_a_wrong_option_gets_the_valid_ones(target, options, message):
    with pytest.raises(PasskitError, match=message):
        et_passkit.plan(target, target_options=options)


def test_a_partitioner_has_its_own_settings():
    own = EthosUPartitioner(EthosUCompileSpec("ethos-u55-128"))
    with pytest.raises(PasskitError, match="Set memory_mode in its compile spec"):
        passes(own, memory_mode="Sram_Only")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra_flags": ["--faster"]}, "^Vela refuses the flags --faster"),
        ({"memory_mode": "Dedicated_Sram"}, "^Vela refuses the board.*arena_mem_area=OffChipFlash"),
    ],
)
def test_what_vela_refuses_ends_no_process_and_blames_no_pass(options, message):
    model, (inputs,) = seeded(lambda: nn.Conv2d(3, 8, 3), (1, 3, 16, 16), 1)
    with pytest.raises(PasskitError, match=message):
        lower_on_example(model, inputs, U55, quantizer="int8", target_options=options)


@pytest.mark.main_version
def test_the_options_of_arms_own_script(tmp_path):
    folder = tmp_path / "mes  débris"
    edge, _, plan = measured(U85, direct_drive=True, intermediates=folder, debug_mode="JSON")
    assert {"out.tosa", "debug.json", "out_debug.xml"} <= {f.name for f in folder.rglob("*")}
    et_passkit.to_executorch(edge)
    assert {name.partition("::")[0] for name in plan.report.firmware.kernels} == {
        "quantized_decomposed"
    }
    with pytest.raises(RuntimeError, match="exceeding the configured capacity of 16 bytes"):
        measured(U85, max_scratch_size=16)


def test_a_model_that_does_not_fit_is_refused_and_can_still_be_measured():
    model, (inputs,) = seeded(lambda: nn.Linear(128, 128), (1, 128), 1)
    with pytest.raises(PasskitError, match="KiB of flash, and the board has 8"):
        et_passkit.lower(model, inputs, "xnnpack", target_options={"flash_kib": 8})
    with pytest.warns(PasskitWarning, match=r"needs \d\d\.\d KiB of flash, and the board has 8"):
        measured(U55, flash_kib=8, sram_kib=8)
    with pytest.warns(PasskitWarning, match="KiB of SRAM"):
        measured(U55, sram_kib=8, memory_mode="Sram_Only")


@needs_qnn
@pytest.mark.main_version
def test_qualcomms_options_reach_its_compile_spec():
    from et_passkit_qualcomm.toolchain.compile_specs import _options

    edge, _, _ = measured(HTP, performance_mode="Power-Saver", dlbc="true")
    delegate = edge.exported_program().graph_module.lowered_module_0
    htp = _options(delegate.compile_specs).backend_options.htp_options
    assert (htp.performance_mode.name, htp.use_dlbc) == ("kHtpPowerSaver", True)


@needs_qnn
@pytest.mark.main_version
def test_a_skipped_operator_goes_to_the_cpu():
    assert measured(HTP, skip_operators="aten.linear.default")[1].cpu_operators
    with pytest.raises(PasskitError, match=r"'aten\.linear', which is no operator"):
        measured(HTP, skip_operators="aten.linear")


def test_a_partitioner_s_flags_must_suit_its_chip():
    spec = EthosUCompileSpec("ethos-u55-128", system_config="Ethos_U85_SYS_DRAM_Mid")
    with pytest.raises(PasskitError, match="describes an Ethos-U85"):
        measured(EthosUPartitioner(spec))


@pytest.mark.main_version
def test_the_linux_driver_s_format_counts_in_two_words():
    edge, _, _ = measured(U85, extra_flags="--separate-io-regions --cop-format COP2")
    edge.to_executorch()
    assert not any("cortex_m" in kernel for kernel in edge.report.firmware.kernels)
