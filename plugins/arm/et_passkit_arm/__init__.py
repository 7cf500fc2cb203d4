"""et-passkit's plugin for Arm Ethos-U and other TOSA backends."""

from __future__ import annotations

import importlib.util
from typing import Any

from et_passkit import Context, PassSpec, Target, hookimpl
from et_passkit_arm import legal, rules

_MACS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
_PARTITIONERS = ["executorch.backends.arm.tosa.partitioner.TOSAPartitioner"]


@hookimpl
def declare_target(context: Context) -> Target:
    return Target(
        chips=[f"ethos-{family}-{macs}" for family, sizes in _MACS.items() for macs in sizes],
        partitioners=_PARTITIONERS,
        chip_of=_chip_of,
        toolchain="et_passkit_arm.toolchain:EthosU",
        missing=_missing,
        presets=rules.PRESETS,
        wide_preset="a16w8",
        widens_results=True,
        seams=rules.SEAMS,
    )


@hookimpl
def use_core_passes(context: Context) -> dict[str, dict[str, Any]]:
    if _is_other_tosa_backend(context):
        return rules.CLEANUPS
    passes = rules.CLEANUPS | rules.SPEED_FOLDS | legal.passes(_has_u55_limits(context))
    return passes | (rules.FOR_SLOW_WEIGHTS if _has_slow_weights(context) else {})


@hookimpl
def pre_quant_passes(context: Context) -> list[PassSpec]:
    speed = rules.speed_passes(context.chip, on_by_default=not _is_other_tosa_backend(context))
    return [*speed, *rules.WIDE_PASSES]


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [
        PassSpec(
            "arm.sum_keepdim",
            "et_passkit_arm.sum_keepdim:SumKeepdim",
            after=["core.remove_redundant_ops"],
            summary="Keep the rank in sums, as TOSA does, then squeeze",
        ),
        PassSpec(
            "arm.convert_by_product",
            "et_passkit_arm.convert_by_product:ConvertByProduct",
            after=["core.remove_redundant_ops"],
            summary="Change between 8 and 16 bits with a product, not a rescale",
            default=not _is_other_tosa_backend(context),
            scopes=["program"],
        ),
        *rules.tosa_passes(context),
    ]


@hookimpl
def annotate_layout(context: Context) -> list[PassSpec]:
    return [
        PassSpec(
            "arm.annotate_channels_last",
            "et_passkit_arm.layout:annotate_channels_last",
            summary="Record each tensor's storage order in tosa_dim_order",
            options={"free_boundary": False},
            meaning="et_passkit_arm.layout:meaning",
        ),
        PassSpec(
            "arm.channels_last_io",
            "et_passkit.layout:ChannelsLastBoundary",
            before=["arm.annotate_channels_last"],
            summary="Make 4-D inputs and outputs channels-last",
            default=False,
            scopes=["program"],
            changes_interface=True,
        ),
        rules.cut_transposes(context),
    ]


def _chip_of(partitioner: Any) -> str | None:
    return getattr(getattr(partitioner, "compile_spec", None), "target", None)


def _has_u55_limits(context: Context) -> bool:
    """With the chip unknown, the result must suit them all."""
    return "u85" not in (context.chip or "")


def _has_slow_weights(context: Context) -> bool:
    """Whether they lie in flash or DRAM. By default, only the U85 has them in SRAM."""
    flags = getattr(getattr(context.partitioner, "compile_spec", None), "compiler_flags", None)
    if flags:
        return not any("Sram_Only" in flag for flag in flags)
    return context.chip is not None and "u85" not in context.chip


def _is_other_tosa_backend(context: Context) -> bool:
    """VGF and plain TOSA have no chip. What is fast on an Ethos-U is only more operators there."""
    return context.chip is None and Target(partitioners=_PARTITIONERS).claims(context.partitioner)


def _missing() -> str | None:
    if importlib.util.find_spec("ethosu") is None:
        return "Vela is not installed. Install et-passkit-arm with its extra, [ethos-u]."
    return None
