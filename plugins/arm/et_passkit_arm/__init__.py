"""et-passkit's plugin for Arm Ethos-U and other TOSA backends."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from et_passkit import Context, Part, PassSpec, Preset, Target, hookimpl
from et_passkit_arm.planning import board, cores, extras, legal, rules, vgf

_MACS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
_PARTITIONERS = ["executorch.backends.arm.tosa.partitioner.TOSAPartitioner"]
_AT = f"{__name__}.toolchain"


@hookimpl
def declare_target(context: Context) -> Target:
    npus = [f"ethos-{family}-{macs}" for family, sizes in _MACS.items() for macs in sizes]
    tosa = Target(
        chips=[*npus, *(f"{cores.PREFIX}{core}" for core in cores.BEST_ISA), vgf.CHIP],
        partitioners=_PARTITIONERS,
        chip_of=_chip_of,
        toolchain=f"{_AT}.tosa:Tosa",
        wide_preset="a16w8",
        widens_results=True,
        seams=rules.SEAMS,
    )
    if cores.is_cortex_m(context):
        settings: dict[str, Any] = {"options": cores.OPTIONS, "check_options": cores.checked}
        return replace(
            tosa, toolchain=f"{_AT}.cortex_m:CortexM", missing=extras.missing_serializer, **settings
        )
    if context.chip == vgf.CHIP:
        return replace(tosa, toolchain=f"{_AT}.vgf:Vgf", missing=extras.missing_converter)
    if _is_plain_tosa(context):
        return tosa
    own: dict[str, Any] = {"options": board.OPTIONS, "check_options": board.checked}
    return replace(tosa, toolchain=f"{_AT}.ethos_u:EthosU", missing=extras.missing_vela, **own)


@hookimpl
def declare_parts(context: Context) -> list[Part | Preset]:
    if cores.is_cortex_m(context):
        return [rules.INT8, *_cortex_m_parts(context)]
    tosa = Part(
        "simulator", "tosa", f"{_AT}.reference_model:ReferenceModel", "TOSA's reference model"
    )
    if context.chip == vgf.CHIP:
        vulkan = Part("simulator", "vulkan", f"{_AT}.vgf:Emulation", "Arm's emulation on Vulkan")
        return [*vgf.PRESETS, vulkan, tosa]
    vela = Part("cost_model", "vela", f"{_AT}.vela_cycles:VelaCycles", "Vela's cycles and SRAM")
    return [rules.INT8, *rules.PRESETS, tosa, vela]


@hookimpl
def use_core_passes(context: Context) -> dict[str, dict[str, Any]]:
    if cores.is_cortex_m(context):
        return cores.CORE_PASSES
    if context.chip == vgf.CHIP:
        return rules.CLEANUPS | vgf.CORE_PASSES
    if _is_plain_tosa(context):
        return rules.CLEANUPS
    passes = rules.CLEANUPS | rules.SPEED_FOLDS | legal.passes(_has_u55_limits(context))
    # What is in float stays on the CPU, whose permute refuses a channels-last image.
    passes["core.contiguous_inside"] = {"spares_quantized": True}
    return passes | (rules.FOR_SLOW_WEIGHTS if board.memory_of(context).has_slow_weights else {})


@hookimpl
def pre_quant_passes(context: Context) -> list[PassSpec]:
    if cores.is_cortex_m(context):
        return cores.guards(context)
    is_ethos_u = not _is_other_tosa_backend(context)
    speed = rules.speed_passes(context.chip, board.memory_of(context), on_by_default=is_ethos_u)
    if context.chip == vgf.CHIP:
        speed = [replace(spec, default=spec.name in vgf.SPEED_PASSES) for spec in speed]
    return [*speed, *rules.WIDE_PASSES, *rules.guards(context.chip == vgf.CHIP)]


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    guard = PassSpec(
        "arm.guard_joined_relu",
        "et_passkit_arm.passes.edge.guard_joined_relu:GuardJoinedRelu",
        after=["core.remove_redundant_ops"],
        summary="Keep a ReLU whose result shares its scale with other values",
        scopes=["program"],
    )
    if cores.is_cortex_m(context):
        return [guard]
    return [
        PassSpec(
            "arm.sum_keepdim",
            "et_passkit_arm.passes.edge.sum_keepdim:SumKeepdim",
            after=["core.remove_redundant_ops"],
            summary="Keep the rank in sums, as TOSA does, then squeeze",
        ),
        PassSpec(
            "arm.convert_by_product",
            "et_passkit_arm.passes.edge.convert_by_product:ConvertByProduct",
            after=["core.remove_redundant_ops"],
            summary="Change between 8 and 16 bits with a product, not a rescale",
            default=not _is_other_tosa_backend(context),
            scopes=["program"],
        ),
        PassSpec(
            "arm.take_bytes",
            "et_passkit_arm.passes.edge.take_bytes:TakeBytes",
            after=["core.remove_redundant_ops"],
            summary="Let the NPU read an input of uint8, in place of a cast on the CPU",
            default=not _is_plain_tosa(context),
            scopes=["program"],
        ),
        PassSpec(
            "arm.select_masks",
            "et_passkit_arm.passes.edge.select_masks:SelectMasks",
            after=["core.remove_redundant_ops"],
            summary="Let the U85 make numbers of a mask that it has compared",
            default=not _has_u55_limits(context),
            scopes=["program"],
        ),
        PassSpec(
            "arm.widen_indices",
            "et_passkit_arm.passes.edge.widen_indices:WidenIndices",
            after=["core.remove_redundant_ops"],
            summary="Give a scatter_add the int64 indices that its kernel takes",
            scopes=["program"],
        ),
        guard,
        *rules.tosa_passes(context),
    ]


@hookimpl
def annotate_layout(context: Context) -> list[PassSpec]:
    if cores.is_cortex_m(context):
        return []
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


def _cortex_m_parts(context: Context) -> list[Part]:
    kernels = f"{_AT}.cortex_m:ReferenceKernels"
    reference = Part("simulator", "reference-kernels", kernels, "The kernels, in PyTorch")
    qemu = Part("simulator", "qemu", f"{_AT}.qemu:Qemu", "The C++ kernels, given two checkouts")
    count = Part("cost_model", "instructions", f"{_AT}.qemu:Instructions", "Counted by QEMU")
    return [qemu, reference, count] if cores.has_checkouts(context) else [reference, qemu]


def _chip_of(partitioner: Any) -> str | None:
    if Target(partitioners=[vgf.PARTITIONER]).claims(partitioner):
        return vgf.CHIP
    return getattr(getattr(partitioner, "compile_spec", None), "target", None)


def _has_u55_limits(context: Context) -> bool:
    """With the chip unknown, the result must suit them all."""
    return "u85" not in (context.chip or "")


def _is_plain_tosa(context: Context) -> bool:
    return context.chip is None and Target(partitioners=_PARTITIONERS).claims(context.partitioner)


def _is_other_tosa_backend(context: Context) -> bool:
    """What is fast on an Ethos-U is only more operators there."""
    return context.chip == vgf.CHIP or _is_plain_tosa(context)
