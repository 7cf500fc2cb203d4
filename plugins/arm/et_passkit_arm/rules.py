"""Which rewrites pay on which chip. Nothing here imports torch."""

from __future__ import annotations

from typing import Any

from et_passkit import PassSpec

FAMILIES = ("u55", "u65", "u85")
_CHANNELS_LAST_IO = "arm.channels_last_io"


def family_of(chip: str | None) -> str | None:
    return next((family for family in FAMILIES if chip and family in chip), None)


def core_passes(family: str | None) -> dict[str, dict[str, Any]]:
    return {
        "core.remove_redundant_ops": {"backend_chooses_layout": True},
        "core.fold_batch_norm": {},
        "core.fold_padding": {"max_stride": 3},
        "core.fold_space_to_depth": {"max_stride": 3, "max_kernel": 64},
        "core.fold_channel_shuffle": {},
        "core.split_linear": {},
        "core.hoist_slices": {},
        "core.fold_layer_norm_affine": {},
    }


def speed_passes(family: str | None) -> list[PassSpec]:
    def rule(name: str, summary: str, on: tuple[str, ...] = FAMILIES, **fields: Any) -> PassSpec:
        factory = f"et_passkit_arm.{name}:{name.title().replace('_', '')}"
        # With the chip unknown, only what wins on all of them runs.
        default = family in on if family else on == FAMILIES
        fields["after"] = [*core_passes(family), *fields.get("after", ())]
        return PassSpec(
            f"arm.{name}", factory, summary=summary, default=default, tunable=True, **fields
        )

    return [
        rule("gather_patches", "Run a convolution of stride above 3 as a gather and a dense one"),
        rule("split_depth_to_space", "Let convolutions write a depth-to-space in place"),
        rule(
            "pool_reductions",
            "Run sums and means over pixels as a pool",
            options={
                "pools_batches": family == "u85",
                "max_pixels": None if family in ("u55", "u85") else 256,
            },
        ),
        rule(
            "expand_layer_norm",
            "Subtract a layer norm's mean once",
            options={"squares_by_table": family in ("u55", "u65")},
            after=["arm.pool_reductions"],
        ),
        rule(
            "expand_softmax", "Take a softmax's maximum with a pool", after=["arm.pool_reductions"]
        ),
        rule(
            "flatten_pixels",
            "Turn an image into tokens without a transpose",
            after=["arm.gather_patches"],
        ),
        rule(
            "lower_1d_pools",
            "Keep 1-D adaptive pools on the NPU",
            options={"shortens_first": family == "u85"},
        ),
        rule(
            "transpose_inputs",
            "Interleave the planes of an input image with a one-hot convolution",
            on=("u55", "u85"),
            before=["arm.gather_patches", "arm.pack_pixels", "arm.flatten_pixels"],
            unless=[_CHANNELS_LAST_IO],
        ),
        rule(
            "transpose_outputs",
            "Separate the planes of an output image with one-hot convolutions",
            after=["arm.split_depth_to_space"],
            before=["arm.pack_pixels"],
            unless=[_CHANNELS_LAST_IO],
        ),
        rule(
            "pack_pixels",
            "Convolve pairs of pixels where an image has few channels",
            after=["arm.gather_patches", "arm.pool_reductions", "arm.split_depth_to_space"],
        ),
    ]
