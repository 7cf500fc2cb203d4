"""The Cortex-M cores, their options, and the core passes that pay there. No torch is imported."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from et_passkit import Context, Option, PasskitError, PassSpec

PREFIX = "cortex-m"
ISAS = ("scalar", "dsp", "mve")
"""Each has all instructions of those before it. ``mve`` is Helium."""
BEST_ISA = dict.fromkeys(("0", "0plus", "3", "23"), "scalar")
BEST_ISA |= dict.fromkeys(("4", "7", "33", "35p"), "dsp") | dict.fromkeys(("55", "85"), "mve")
CHECKOUTS = {
    "executorch_source": ("pytorch/executorch", "third-party/flatbuffers/include/flatbuffers"),
    "cmsis_nn_source": ("ARM-software/CMSIS-NN", "Include/arm_nnfunctions.h"),
}
OPTIONS = [
    Option("isa", "The instruction set of the kernels, if not the core's best", choices=ISAS),
    *(
        Option(name, f"A checkout of {repository}, to run on QEMU", kind=Path)
        for name, (repository, _) in CHECKOUTS.items()
    ),
]
CORE_PASSES: dict[str, dict[str, Any]] = {
    "core.remove_redundant_ops": {},
    "core.fold_batch_norm": {},
    "core.contiguous_inside": {},
    "core.fold_pixel_scaling": {},
    "core.fold_space_to_depth": {},
    "core.fold_channel_shuffle": {},
    "core.hoist_slices": {},
    "core.bound_masks": {},
    "core.unroll_recurrent": {},
    "core.explicit_padding": {"when": ["named"]},
    "core.split_transposed_conv": {"when": ["!3d"]},
    "core.slice_padding": {},
    # The kernels refuse these. The others are faster as they are.
    "core.split_pools": {"when": ["1d", "max dilated", "max adaptive"]},
    "core.split_resizes": {},
    "core.expand_norms": {"when": ["!rms_norm !instance_norm"]},
    "core.respell_operators": {"when": ["clip", "clamp_min", "clamp_max"]},
    "core.store_constants": {},
}


def is_cortex_m(context: Context) -> bool:
    return (context.chip or "").startswith(PREFIX)


def core_of(context: Context) -> str:
    return (context.chip or "").removeprefix(PREFIX)


def isa_of(context: Context) -> str:
    return context.options.get("isa", BEST_ISA[core_of(context)])


def has_checkouts(context: Context) -> bool:
    return CHECKOUTS.keys() <= context.options.keys()


def checked(context: Context) -> dict[str, Any]:
    best, options = BEST_ISA[core_of(context)], dict(context.options)
    if ISAS.index(isa_of(context)) > ISAS.index(best):
        known = " or ".join(ISAS[: ISAS.index(best) + 1])
        raise PasskitError(f"A {context.chip} has no {options['isa']}. Set isa to {known}.")
    for name, (repository, landmark) in CHECKOUTS.items():
        if name not in options and options.keys() & CHECKOUTS.keys():
            raise PasskitError(f"QEMU also needs a checkout of {repository}. Name it in {name}.")
        if name in options and not Path(options[name], landmark).exists():
            raise PasskitError(
                f"{options[name]} has no {landmark}. Set {name} to a checkout of {repository}, "
                "with its submodules."
            )
    return options


def guards(context: Context) -> list[PassSpec]:
    early = [name for name in CORE_PASSES if name != "core.contiguous_inside"]

    def guard(name: str, summary: str, **fields: Any) -> PassSpec:
        factory = f"et_passkit_arm.passes.pre_quant.{name}:{name.title().replace('_', '')}"
        return PassSpec(f"arm.{name}", factory, summary=summary, after=early, **fields)

    return [
        guard("guard_crops", "Write a pad's negative amounts as slices"),
        guard(
            "guard_strided_rows",
            "Pad a single row before its strided convolution",
            default=isa_of(context) == "mve",
        ),
    ]
